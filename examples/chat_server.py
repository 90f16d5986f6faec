"""A support assistant over HTTP, with stored conversations, a cap for each user, and refunds.

    pip install . fastapi uvicorn
    python examples/chat_server.py
    AUTH="Authorization: Bearer $(curl -s -X POST 127.0.0.1:8000/users)"
    curl -N 127.0.0.1:8000/chat -H "$AUTH" --json '{"text": "Please refund order 1"}'
    curl 127.0.0.1:8000/approvals/ID -H "$AUTH" --json '{"approve": true}'
    curl 127.0.0.1:8000/spend -H "$AUTH"

It needs no key: a mock answers unless CHAT_MODEL names a model, as in "openai:gpt-6-luna". Its data
is in chat.db, or the file that CHAT_DB names, and its spend is in a ledger beside that.

Anyone who can reach it can sign up, and so get a new cap. So it listens only on loopback, and has a
budget for all users together. It runs two workers, which share the caps through the ledger.
"""

import asyncio
import hashlib
import json
import os
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel, Field

from executionkit import (
    DEFER,
    ApprovalGate,
    ApprovalPendingError,
    Budget,
    ExecutionKitError,
    Kit,
    Ledger,
    LLMProvider,
    MockProvider,
    Price,
    ToolCall,
    ToolError,
    get_provider,
    stream,
)

SYSTEM = "You help the customers of a shop. Be brief."
EVERYONE, EACH_DAY, EACH_MONTH = Budget(usd=100), Budget(usd=1), Budget(usd=20)
LONGEST_TURN = 600  # Seconds. After that, a worker is taken to have died in it.
GATE = ApprovalGate(lambda request: DEFER if request.subject == "refund" else True)
TABLES = """
CREATE TABLE IF NOT EXISTS users (id TEXT PRIMARY KEY, messages TEXT, busy_until REAL);
CREATE TABLE IF NOT EXISTS orders (user TEXT, number INTEGER, dollars INTEGER);
CREATE TABLE IF NOT EXISTS refunds (user TEXT, number INTEGER, dollars INTEGER);
CREATE TABLE IF NOT EXISTS pauses (id TEXT PRIMARY KEY, user TEXT, calls TEXT, state TEXT);
"""


class Said(BaseModel):
    text: str = Field(max_length=8000, pattern=r"\S")


class Verdict(BaseModel):
    approve: bool


# The model never sees `db` or `user`, so it cannot reach another user's orders.
async def list_orders(db: sqlite3.Connection, user: str) -> dict[int, int]:
    """Give the dollars that can still be refunded, for each order number."""
    paid = db.execute("SELECT number, dollars FROM orders WHERE user = ?", [user])
    refunded = dict(db.execute("SELECT number, dollars FROM refunds WHERE user = ?", [user]))
    return {number: dollars - refunded.get(number, 0) for number, dollars in paid}


async def refund(db: sqlite3.Connection, user: str, number: int) -> str:
    """Refund an order in full."""
    if not (dollars := (await list_orders(db, user)).get(number)):
        raise ToolError(f"Order {number} has nothing to refund.")
    db.execute("INSERT INTO refunds VALUES (?, ?, ?)", [user, number, dollars])
    return f"Refunded ${dollars}."


class Assistant:
    def __init__(self, provider: LLMProvider, path: str, system: str, each_day: Budget) -> None:
        self.db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self.db.executescript(TABLES)
        self.system, self.each_day = system, each_day
        self.ledger = Ledger(f"{path}.spend")
        self.kit = Kit(provider, max_cost=self.ledger.budget("everyone", day=EVERYONE))

    @asynccontextmanager
    async def conversation(self, user: str, feature: str) -> AsyncIterator[Kit]:
        """A user has one turn at a time, whichever worker takes it."""
        take = "UPDATE users SET busy_until = ?1 + ?2 WHERE id = ?3 AND busy_until < ?1 RETURNING *"
        while not (rows := self.db.execute(take, [time.time(), LONGEST_TURN, user]).fetchall()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        cap = self.ledger.budget(user, day=self.each_day, month=EACH_MONTH)
        kit = self.kit.child(cap, user, messages=json.loads(rows[0][1]), tags={"feature": feature})
        try:
            yield kit
        finally:
            update = "UPDATE users SET messages = ?, busy_until = 0 WHERE id = ?"
            self.db.execute(update, [json.dumps(kit.messages), user])

    async def turn(self, user: str, text: str | None, **resume: Any) -> dict[str, Any]:
        """Run a turn, and store all that it leaves."""
        async with self.conversation(user, "approval" if resume else "chat") as kit:
            tools = [partial(each, self.db, user) for each in (list_orders, refund)]
            try:
                result = await kit.turn(
                    text,
                    tools,
                    system=self.system,
                    approval_gate=GATE,
                    max_history_messages=20,
                    max_tokens=4000,  # A reply that is lost is charged this much.
                    **resume,
                )
                return {"done": result.value, "cost": result.cost.to_dict()}
            except ExecutionKitError as error:
                requests = error.requests if isinstance(error, ApprovalPendingError) else ()
                calls = [{"tool": each.subject, **each.metadata} for each in requests]
                ending: dict[str, Any] = (
                    {"waiting": calls} if calls else {"error": type(error).__name__}
                )
                if error.state:  # After a resume, it knows which tools have run.
                    # It gets a new id, so that a repeated approval cannot reach a later call.
                    ending["approval"] = pause = new_id()
                    row = pause, user, json.dumps(calls), json.dumps(error.state)
                    self.db.execute("INSERT INTO pauses VALUES (?, ?, ?, ?)", row)
                return ending  # A vendor's message is not for our users.

    async def reply(self, user: str, text: str) -> AsyncIterator[str]:
        """Lines of JSON: pieces of `text`, and then one with `done`, `waiting` or `error`."""
        # After a disconnect the model's call finishes, so the user is charged only what it cost.
        async with stream(self.turn(user, text), on_leave="finish") as run:
            async for piece in run.text():
                yield json.dumps({"text": piece}) + "\n"
        yield json.dumps(run.result) + "\n"


def create_app(
    provider: LLMProvider, path: str, system: str = SYSTEM, each_day: Budget = EACH_DAY
) -> FastAPI:
    assistant = Assistant(provider, path, system, each_day)
    db = assistant.db

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with assistant.kit:
            yield
        db.close()

    async def signed_in(authorization: Annotated[str, Header()] = "") -> str:
        user = id_of(authorization.removeprefix("Bearer "))
        if not db.execute("SELECT 1 FROM users WHERE id = ?", [user]).fetchone():
            raise HTTPException(401, "Send the token from POST /users as a Bearer token.")
        return user

    app = FastAPI(lifespan=lifespan)

    @app.post("/users", response_class=PlainTextResponse)
    async def sign_up() -> str:
        token = new_id()
        db.execute("INSERT INTO users VALUES (?, '[]', 0)", [id_of(token)])
        db.execute("INSERT INTO orders VALUES (?, 1, 40)", [id_of(token)])  # Something to refund.
        return token

    @app.post("/chat")
    async def chat(user: Annotated[str, Depends(signed_in)], said: Said) -> StreamingResponse:
        lines = assistant.reply(user, said.text)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @app.get("/approvals")
    async def approvals(user: Annotated[str, Depends(signed_in)]) -> dict[str, Any]:
        rows = db.execute("SELECT id, calls FROM pauses WHERE user = ?", [user])
        return {pause: json.loads(calls) for pause, calls in rows}

    @app.post("/approvals/{pause}")
    async def decide(
        user: Annotated[str, Depends(signed_in)], pause: str, verdict: Verdict
    ) -> dict[str, Any]:
        # One statement reads the state and removes it, so only one request can resume it.
        take = "DELETE FROM pauses WHERE id = ? AND user = ? RETURNING calls, state"
        if not (rows := db.execute(take, [pause, user]).fetchall()):
            raise HTTPException(404, "Nothing of yours waits under that id.")
        calls, state = map(json.loads, rows[0])
        decisions = {call["tool_call_id"]: verdict.approve for call in calls}
        return await assistant.turn(user, None, resume=state, decisions=decisions)

    @app.get("/spend")
    async def spend(user: Annotated[str, Depends(signed_in)]) -> list[dict[str, Any]]:
        return await assistant.ledger.report(["day", "feature"], budget=user)

    return app


def new_id() -> str:
    return secrets.token_hex(16)


def id_of(token: str) -> str:
    """A token is not stored, so a copy of the database signs nobody in."""
    return hashlib.sha256(token.encode()).hexdigest()


def mock_reply(messages: list[dict[str, Any]]) -> str | ToolCall:
    last = messages[-1]
    if last["role"] == "user" and "refund" in last["content"].lower():
        return ToolCall(f"call{len(messages)}", "refund", {"number": 1})
    return f"I am a mock. I was told: {last['content'][:200]}"


def choose_provider() -> LLMProvider:
    model = os.environ.get("CHAT_MODEL")
    return get_provider(model) if model else MockProvider(mock_reply, price=Price(1, 5))


def app_for_worker() -> FastAPI:
    return create_app(choose_provider(), os.environ.get("CHAT_DB", "chat.db"))


if __name__ == "__main__":
    app, port = f"{Path(__file__).stem}:app_for_worker", int(os.environ.get("CHAT_PORT", "8000"))
    uvicorn.run(app, factory=True, host="127.0.0.1", port=port, workers=2)
