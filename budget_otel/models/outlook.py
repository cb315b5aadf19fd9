"""Whether an agent can afford another turn after this request, and what it keeps in reserve if so."""

from collections.abc import Iterator
from time import monotonic

from opentelemetry.context import Context

from budget_otel.models.ask import USEFUL_REPLY, Ask
from budget_otel.models.charge import Charge
from budget_otel.models.holder import Holder
from budget_otel.models.sizes import Size
from budget_otel.models.spend import Spend
from budget_otel.models.worst_case import HELD
from budget_otel.runs.ending import WITHIN, Agent, Answer, Cause, set_aside, time_aside, tools_off
from budget_otel.stores.account import Account
from budget_otel.values.usage import Amounts

#: Tokens for what is left of a turn's tool results when they are cut as short as they go.
_RESULTS = 300
#: Seconds for the work around a request.
_SLACK = 0.2


class Outlook:
    def __init__(self, charge: Charge, ask: Ask, context: Context) -> None:
        self._run, self._accounts, self._ask = charge.run, charge.accounts, ask
        ending, within = charge.run.ending, context.get(WITHIN)
        if not isinstance(within, Agent):
            within = ending.agent = ending.agent or Agent()
        self.agent: Agent = within
        self.holder = Holder(charge, ask, within)
        self._others: list[Answer] = []
        #: What each account had used when the request was admitted.
        self._before: dict[Account, dict[str, float]] = {}

    def admitted(self) -> None:
        agent = self.agent
        if agent.answer is not None and agent.replied:
            agent.slowest_tools = max(agent.slowest_tools, monotonic() - agent.replied)
        self._before = {
            each: {**each.tally.used, "seconds": monotonic() - each.opened} for each in self._accounts
        }
        if self._ask.has_tools:  # Agents beside this one must see its need before it looks at theirs.
            self._run.ending.reserve(
                agent,
                Answer(self._accounts, self._to_go_on(self._ask.input), self._seconds(), self.holder.useful),
            )
        self._others = self._run.ending.others_than(agent)

    def told_to_stop(self) -> Cause | None:
        """Why refusals of tools make this request the last, if they do. Call it once for each turn."""
        stuck = self._run.ending.next_turn(self._run.own.tally.used["tool_calls"])
        return next(filter(None, (tools_off(each) for each in self._accounts if not each.shadow)), stuck)

    def runs_out(self) -> Cause | None:
        """The limit that could not pay for a last request after this one."""
        short = self._exceeded(self._needs(self._to_go_on(self._ask.input), turn=True))
        return next((cause for cause in short if not cause.account.shadow), None)

    def in_time(self, account: Account) -> float:
        """The output that can be written before a deadline, at the pace of this agent's slowest reply."""
        agent = self.agent
        assert account.deadline is not None
        left = account.deadline - time_aside(agent.callers, account) - monotonic() - _SLACK
        return left * agent.slowest_output / agent.slowest_reply if agent.slowest_reply else float("inf")

    def is_last(self) -> None:
        """Until the reply is in, agents beside this one must still count on its cost."""
        useful = self.holder.useful
        cost = self.holder.price(self._ask.input).amounts(useful)
        self._run.ending.reserve(self.agent, Answer(self._accounts, cost, 0, useful))

    def ends(self) -> None:
        if self._ask.has_tools:
            self._run.ending.reserve(self.agent, None)

    def replied(self, spend: Spend, seconds: float, was_last: bool) -> None:
        """From now on the reserve follows what the request really was."""
        agent = self.agent
        if not self._ask.has_tools:
            return
        agent.replied = monotonic()
        if seconds > agent.slowest_reply:
            agent.slowest_reply, agent.slowest_output = seconds, spend.output
        size = self._ask.input.counted(spend.input)
        answer = Answer(self._accounts, self._answer(size, spend.output), self._seconds(), self.holder.useful)
        goes_on = self._ask.may_call_tools and not was_last and spend.calls_tools is not False
        self._run.ending.reserve(agent, answer if goes_on else None)

    def review(self, spend: Spend) -> Iterator[tuple[Cause, str]]:
        """Note the limits that the request needed. Yields how each shadow budget would have cut it."""
        ask, useful = self._ask, self.holder.least
        size = ask.input.counted(spend.input) if ask.countable and ask.input.guessed else ask.input
        worst = self.holder.price(size)
        stages = {
            "refused": self._needs(worst.amounts(useful)),
            "last_answer": self._needs(self._to_go_on(size), turn=True) if ask.may_call_tools else {},
            "truncated": self._needs(worst.amounts(min(spend.output // ask.replies + 1, self.holder.cap))),
        }
        cut: set[Account] = set()
        for reason, needs in stages.items():
            for (account, counter), amount in needs.items():
                account.needed[counter] = max(account.needed.get(counter, 0), amount)
            for cause in self._exceeded(needs):
                if cause.account.shadow and cause.account not in cut:
                    cut.add(cause.account)
                    yield cause, "trimmed" if reason == "refused" and ask.longest_result() else reason

    def _needs(self, amounts: Amounts, *, turn: bool = False) -> dict[Cause, float]:
        """The limits under which these amounts fit. A further `turn` must leave every agent its answer."""
        answers, needs = self._others if turn else self.agent.callers, dict[Cause, float]()
        for account, used in self._before.items():
            for counter in (*HELD, "model_calls"):
                if amounts.get(counter) or counter == "model_calls":
                    aside = set_aside(answers, account, counter)
                    needs[Cause(account, counter)] = used[counter] + amounts.get(counter, 0) + aside
            if turn and self.agent.slowest_reply:
                ahead = self.agent.slowest_reply + self.agent.slowest_tools + self._seconds()
                needs[Cause(account, "seconds")] = (
                    used["seconds"] + ahead + time_aside(self.agent.callers, account)
                )
        return needs

    @staticmethod
    def _exceeded(needs: dict[Cause, float]) -> Iterator[Cause]:
        for cause, amount in needs.items():
            account, counter = cause
            allowed = account.policy.seconds if counter == "seconds" else account.limits.get(counter)
            if allowed is not None and amount > allowed:
                yield cause

    def _to_go_on(self, size: Size) -> Amounts:
        """The likely cost of this request, cache included, and the worst case of a last one after it."""
        output = min(max(size.output, USEFUL_REPLY) if size.output else self.holder.useful, self.holder.cap)
        likely, answer = self.holder.price(size, warm=True).amounts(output), self._answer(size, output)
        return {counter: n + likely.get(counter, 0) for counter, n in answer.items()}

    def _answer(self, size: Size, output: int) -> Amounts:
        # The reply comes back as input, where it is estimated high.
        later = size._replace(tokens=size.tokens + 2 * output + _RESULTS)
        return {**self.holder.price(later).amounts(self.holder.useful), "model_calls": 1}

    def _seconds(self) -> float:
        """An answer is likely to be longer than a call of tools, though not in proportion."""
        agent = self.agent
        longer = min(max(USEFUL_REPLY / max(agent.slowest_output, 1), 1.25), 2.5)
        return agent.slowest_reply * longer + _SLACK
