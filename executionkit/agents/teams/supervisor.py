"""One agent that picks who answers."""

import re
from collections.abc import Mapping, Sequence

from ..._parsing.json_text import extract_json, without_thinking
from ..._parsing.output_schema import OutputSchema
from ..._util.checks import check_type
from ...answers import normalized
from ...errors import MaxIterationsError, PatternError
from .._conversation import answered, recording_tools_on_failure
from .._team_context import TEAM, add_new, changed_team
from ..pattern import Pattern
from ..types import Context, Message, Result, Role
from ._members import (
    Member,
    ask,
    by_normal_form,
    check_member,
    check_members,
    decide,
    describe,
    name_of,
    one_word,
    paragraphs,
    quote,
)

_LABEL = re.compile(r"""\A[*"']*route[*"']* ?[:=](?:\*\* )?""")


class Supervisor(Pattern):
    """Has a classifier choose one route by its `description`, and gives that route the task.

    The classifier is asked for JSON. A reply that is only a route's name also serves, in any case
    or markup, as in "Technical!" or "Route: technical". A question, or a sentence that mentions a
    route, is sent back, up to twice. An unknown route, or none, goes to `default_route` or raises
    `PatternError`. The metadata holds `route` and `used_default`.

    The classifier and the route are shown the conversation in the `messages` of the run's
    `Context`. Of several replies in a row, they see only the last. A run that failed or waits for
    an approval is shown only if tools ran, with their results.

    Args:
        classifier: Chooses the route.
        routes: Agents or patterns, by the name of their route.
        formatter: Sees the task and the answer, and writes the output.
        default_route: The key in `routes` to fall back on.
    """

    pattern_type = "supervisor"

    def __init__(
        self,
        classifier: Member,
        routes: Mapping[str, Member],
        formatter: Member | None = None,
        default_route: str | None = None,
    ) -> None:
        check_member("classifier", classifier)
        check_member("formatter", formatter, optional=True)
        check_type("routes", routes, Mapping, optional=False)
        check_members("routes", routes.values())
        for name in routes:
            check_type("A route's name", name, str, optional=False)
        if default_route is not None and default_route not in routes:
            raise ValueError(f"default_route must be one of {list(routes)}, not {default_route!r}.")
        self._classifier, self._routes = classifier, dict(routes)
        self._formatter, self._default = formatter, default_route
        self._names = by_normal_form("The names of routes", list(routes))
        # Without "none", constrained output would force a choice where none fits.
        self._no_route = [] if "none" in self._names else ["none"]
        route = {"type": "string", "enum": [*routes, *self._no_route]}
        schema = {"type": "object", "properties": {"route": route}, "required": ["route"]}
        self._schema = OutputSchema(schema, constrained=True)
        self._members = [self._classifier, *self._routes.values(), self._formatter]

    async def _execute(self, ctx: Context) -> Result:
        team = TEAM.get()
        history = self._conversation(team.history or (), ctx.task)
        # A member that is a pattern has the history in its task.
        with changed_team(history=()), recording_tools_on_failure(ctx.messages):
            route, chosen, output = await self._answer(ctx, history)
        if not (team.replies and team.replies[-1].content == output):
            # The next run takes the last reply for the answer.
            add_new(ctx.messages, [*(team.replies or ()), Message.assistant(output, route)])
        return Result(output, metadata={"route": route, "used_default": chosen is None})

    async def _answer(self, ctx: Context, history: list[Message]) -> tuple[str, str | None, str]:
        chosen = await self._choose(ctx, history)
        route = chosen or self._default
        assert route is not None
        output = await ask(
            ctx,
            self._routes[route],
            [*history, Message.user(ctx.task)],
            last=self._formatter is None,
        )
        if self._formatter is not None:
            aim = "Write this reply up as the final answer to the task."
            prompt = paragraphs(f"Task: {ctx.task}", quote(route, output), aim)
            output = await ask(ctx, self._formatter, prompt, last=True)
        return route, chosen, output

    def _conversation(self, record: Sequence[Message], task: str) -> list[Message]:
        """The tasks and their answers."""
        answerers = {name_of(each) for each in self._members[1:] if each}
        choosers = {name_of(self._classifier)} - answerers
        kept: list[Message] = []
        for each in answered(record):
            if each.role is Role.ASSISTANT and each.name in choosers:
                continue
            if kept and kept[-1].role is each.role is Role.ASSISTANT:
                kept.pop()
            kept.append(each)
        is_repeated = kept and (kept[-1].role, kept[-1].content) == (Role.USER, task)
        return kept[:-1] if is_repeated else kept

    async def _choose(self, ctx: Context, history: list[Message]) -> str | None:
        """The route, or `None` for the default."""
        prompt = paragraphs(
            f"Choose the route that should handle the task.\n{describe(self._routes)}",
            'If no route fits, choose "none".' if self._no_route else "",
            "The conversation so far:" if history else "",
            *(quote(each.name or each.role, each.content) for each in history),
            f"Task: {ctx.task}",
        )
        try:
            choice = await decide(ctx, self._classifier, prompt, self._schema, self._read)
        except MaxIterationsError as error:
            if self._default is None or "undecided" not in error.metadata:
                raise
            return None
        route = self._names.get(self._spelling(choice))
        if route is None and self._default is None:
            raise PatternError(
                f"The classifier chose {choice!r:.80}, which is none of {list(self._routes)}. "
                "Add that route, or set default_route."
            )
        return route

    def _spelling(self, text: str) -> str:
        plain = normalized(text) or ""  # A route's own name may hold what is stripped below.
        return plain if plain in self._names else one_word(_LABEL.sub("", plain))

    def _read(self, text: str) -> str:
        answer = without_thinking(text)
        plain = self._spelling(answer)
        if plain in self._names or plain.isidentifier():
            return answer
        data = extract_json(text)
        route = data.get("route", data) if isinstance(data, dict) else data
        if not isinstance(route, str | None):
            raise ValueError('"route" must be the name of one route.')
        return route or ""
