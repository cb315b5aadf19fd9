"""The arithmetic of admission. The store that calls it makes each step atomic; ledger.lua is its twin."""

from collections.abc import Sequence
from time import time_ns

from budget_otel.stores.account import NOTHING, Account, Denial, Hold, Tally
from budget_otel.values.usage import Amounts
from budget_otel.values.windows import end_of


def admit(
    accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
) -> Sequence[Denial]:
    """Charge every account, or none. The call is admitted unless an enforcing account denies it."""
    denials: tuple[Denial, ...] = ()
    for account in accounts:
        if (denial := _check(account, amounts, repeat, hold)) is not None:
            denials += (denial,)
    if denials and (enforced := [denial for denial in denials if not denial.account.shadow]):
        return enforced
    for account in accounts:
        tally = account.tally
        if hold is not None and hold.id in tally.gone:
            _add(tally.used, tally.gone.pop(hold.id), -1, floor=0)
        if account.window is not None and not tally.ends:
            tally.ends = end_of(account.window, now())
        _add(tally.used, amounts, 1)
        if denials and any(denial.account is account for denial in denials):
            _add(tally.excused, amounts, 1)
        elif repeat is not None and account.repeats is not None:
            tally.repeats[repeat] = tally.repeats.get(repeat, 0) + 1
        if hold is not None and not account.shadow:
            _replace(tally, hold)
    return denials


def settle(accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
    """Charge what has already been spent, whatever the limits."""
    for account in accounts:
        tally = account.tally
        if hold is not None and hold.id in tally.gone:
            if not tally.gone[hold.id]:  # The request belongs to a window that has passed.
                if not hold.amounts:
                    del tally.gone[hold.id]
                continue
            _add(tally.used, tally.gone.pop(hold.id), -1, floor=0)
        if account.window is not None and not tally.ends:
            tally.ends = end_of(account.window, now())
        _add(tally.used, amounts, 1, floor=0)  # A correction is negative, and may follow a reset.
        tally.suspect = True
        if hold is not None and not account.shadow:
            _replace(tally, hold)


def reset(account: Account) -> None:
    """Forget the charges. Requests in flight keep their holds."""
    tally = account.tally
    tally.used = NOTHING.copy()
    tally.repeats.clear()
    tally.excused.clear()


def advance(account: Account, time: int) -> None:
    """Start afresh if the window has passed, and turn the holds of dead holders into charges."""
    tally = account.tally
    if account.window is not None:
        tally.suspect = True  # Another deploy may have charged it under other limits.
        if 0 < tally.ends <= time:
            tally.gone = {hold_id: {} for hold_id in tally.holds}
            tally.used, tally.held = NOTHING.copy(), {}
            tally.excused, tally.holds, tally.leases, tally.lost, tally.ends = {}, {}, {}, {}, 0
    for hold_id in [hold_id for hold_id, lease in tally.leases.items() if lease <= time]:
        tally.gone[hold_id] = tally.holds[hold_id]
        _add(tally.used, tally.holds[hold_id], 1)
        _replace(tally, Hold(hold_id, {}, {}))


def restore(account: Account, seen: Tally, time: int) -> None:
    """Put back what the store once confirmed, if it has lost that."""
    tally = account.tally
    reborn = tally.born != seen.born
    if not seen.born or not (reborn or tally.version < seen.version):
        return
    tally.version, tally.suspect = max(tally.version, seen.version), True
    if account.window is not None:
        if seen.ends <= time:
            return
        if tally.ends <= time:
            tally.used, tally.ends = NOTHING.copy(), seen.ends
    # A new tally has only what was charged since the loss. An old copy of the same one has part of `seen`.
    had = tally.lost.get(str(seen.born), {}) if reborn else tally.used
    missing = {name: n - had.get(name, 0) for name, n in seen.used.copy().items() if n > had.get(name, 0)}
    _add(tally.used, missing, 1)
    if reborn:
        tally.lost[str(seen.born)] = {**had, **{name: seen.used[name] for name in missing}}
    tally.repeats.update(
        {each: max(n, tally.repeats.get(each, 0)) for each, n in seen.repeats.copy().items()}
    )
    for hold_id, amounts in seen.holds.items():
        if hold_id not in tally.holds and hold_id not in tally.gone:
            _replace(tally, Hold(hold_id, amounts, {}))
            tally.leases[hold_id] = seen.leases.get(hold_id, time)


def now() -> int:
    return time_ns() // 1_000_000


def _check(account: Account, amounts: Amounts, repeat: str | None, hold: Hold | None) -> Denial | None:
    tally, limits = account.tally, account.limits
    if hold is not None:
        amounts = dict(amounts)
        _add(amounts, hold.least if account.shadow else hold.amounts, 1)
        _add(amounts, tally.holds.get(hold.id, {}), -1)
    if account.shadow and tally.excused:
        amounts = dict(amounts)
        _add(amounts, tally.excused, -1)
    for counter in limits if tally.suspect else amounts:
        if counter in limits:
            used = tally.used.get(counter, 0)
            if used + tally.held.get(counter, 0) + amounts.get(counter, 0) > limits[counter]:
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
    tally.leases.pop(hold.id, None)
    if hold.amounts:
        tally.holds[hold.id] = hold.amounts
        _add(tally.held, hold.amounts, 1)


def _add(counts: dict[str, int], amounts: Amounts, sign: int, floor: int | None = None) -> None:
    # No call comes between a read and its write, so the garbage collector cannot settle a stream there.
    for counter in amounts:
        if counter not in counts:
            counts[counter] = 0
        counts[counter] += sign * amounts[counter]
        if floor is not None and counts[counter] < floor:
            counts[counter] = floor
