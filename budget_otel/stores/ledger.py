"""The arithmetic of admission. The store that calls it makes each function one atomic step."""

from collections.abc import Sequence

from budget_otel.stores.account import Account, Denial, Hold, Tally
from budget_otel.usage import Amounts


def admit(
    accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
) -> Sequence[Denial]:
    """Charge every account, or none. The call is admitted unless an enforcing account denies it."""
    denials: tuple[Denial, ...] = ()
    for account in accounts:
        if denial := _check(account, amounts, repeat, hold):
            denials += (denial,)
    if denials and (enforced := [denial for denial in denials if not denial.account.shadow]):
        return enforced
    for account in accounts:
        tally = account.tally
        used = tally.used
        for counter in amounts:
            used[counter] += amounts[counter]
        if denials and any(denial.account is account for denial in denials):
            _add(tally.held, amounts, -1)
        elif repeat is not None and account.repeats is not None:
            tally.repeats[repeat] = tally.repeats.get(repeat, 0) + 1
        if hold is not None and not account.shadow:
            _replace(tally, hold)
    return denials


def settle(accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
    """Charge what has already been spent, whatever the limits."""
    for account in accounts:
        tally = account.tally
        for counter, amount in amounts.items():  # A correction is negative, and may follow a reset.
            tally.used[counter] = max(0, tally.used[counter] + amount)
        tally.suspect = True
        if hold is not None and not account.shadow:
            _replace(tally, hold)


def reset(account: Account) -> None:
    """Forget the charges. Requests in flight keep their holds."""
    tally = account.tally
    tally.used.clear()
    tally.repeats.clear()
    if account.shadow:
        tally.held.clear()


def _check(account: Account, amounts: Amounts, repeat: str | None, hold: Hold | None) -> Denial | None:
    tally, limits = account.tally, account.limits
    if hold is not None:
        amounts = dict(amounts)
        _add(amounts, hold.least if account.shadow else hold.amounts, 1)
        _add(amounts, tally.holds.get(hold.id, {}), -1)
    for counter in limits if tally.suspect else amounts:
        if counter in limits:
            used = tally.used[counter]
            if used + tally.held[counter] + amounts.get(counter, 0) > limits[counter]:
                return Denial(account, counter, limits[counter], used)
    if repeat is not None and account.repeats is not None:
        seen = tally.repeats.get(repeat, 0)
        if seen >= account.repeats:
            return Denial(account, "repeats", account.repeats, seen)
    if hold is None:
        tally.suspect = False
    return None


def _replace(tally: Tally, hold: Hold) -> None:
    _add(tally.held, tally.holds.pop(hold.id, {}), -1)
    if hold.amounts:
        tally.holds[hold.id] = hold.amounts
        _add(tally.held, hold.amounts, 1)


def _add(counts: dict[str, int], amounts: Amounts, sign: int) -> None:
    for counter, amount in amounts.items():
        counts[counter] = counts.get(counter, 0) + sign * amount
