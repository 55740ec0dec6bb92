"""The HTTP server of a live trial."""

import asyncio
import hmac
import ipaddress
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from threading import Event, Thread
from typing import Any

from jitaikit.errors import InputError
from jitaikit.service import schemas
from jitaikit.service.policies import LOGGER, log_failure
from jitaikit.service.trial import LiveTrial
from jitaikit.utils.extras import require_extras
from jitaikit.version import __version__

with require_extras():
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse
    from fastapi_offline import FastAPIOffline
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 65_536
_MIN_PUBLIC_TOKEN_LENGTH = 20
_STATUS_BY_ERROR: Mapping[type[InputError], int] = frozendict(
    {schemas.NotFoundError: 404, schemas.ConflictError: 409, schemas.DatabaseUnavailableError: 503}
)
_STORED_RESPONSE = {"stored": True}


def _make_error_response(status: int, detail: str) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
    return JSONResponse({"detail": detail}, status, headers.get(status))


class _TokenAndSizeCheck:
    """ASGI middleware that checks the token before it reads a body, and limits the body's size."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # GET and HEAD need no token: they serve only the health check and the documentation.
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self.app(scope, receive, send)
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(token, self.token) and scheme.lower() == b"bearer"):
            response = _make_error_response(401, "Send Authorization: Bearer TOKEN.")
            return await response(scope, receive, send)
        body, has_more = b"", True
        while has_more:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                response = _make_error_response(413, f"The body exceeds {MAX_BODY_BYTES:,} bytes.")
                return await response(scope, receive, send)

        async def receive_body() -> Message:
            return {"type": "http.request", "body": body}

        try:
            json_scope = {**scope, "headers": [(b"content-type", b"application/json")]}
            await self.app(json_scope, receive_body, send)
        except Exception as error:
            log_failure("A request failed", error)
            response = _make_error_response(500, "The server failed. See its log.")
            await response(scope, receive, send)


def _poll_clock(trial: LiveTrial, stop_event: Event, interval_seconds: float) -> None:
    while trial.clock and not stop_event.is_set():
        try:
            trial.catch_up()
        except Exception as error:
            log_failure("The clock could not close a day, and will try again", error)
        stop_event.wait(interval_seconds)


def create_app(trial: LiveTrial, token: str, poll_interval_seconds: float = 1.0) -> FastAPI:
    """Create the ASGI application, which requires the bearer `token` and closes `trial` on exit.

    Unless `trial` has manual updates, a thread calls `trial.catch_up` every
    `poll_interval_seconds`.
    """

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop_event = Event()
        clock_thread = Thread(
            target=_poll_clock, args=(trial, stop_event, poll_interval_seconds), daemon=True
        )
        clock_thread.start()
        yield
        stop_event.set()
        clock_thread.join(10)
        # A signal ends the process next. Closing first merges SQLite's write-ahead log into the
        # database file.
        trial.close()

    app = FastAPIOffline(
        title="jitaikit",
        version=__version__,
        description="A trial's decisions. Dates are the participant's own. Any request may be "
        "repeated, and after a 503 or no answer it should be.",
        lifespan=run_lifespan,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.add_middleware(_TokenAndSizeCheck, token=token)

    @app.exception_handler(InputError)
    async def handle_input_error(_: Request, error: InputError) -> JSONResponse:
        if isinstance(error, schemas.DatabaseUnavailableError):
            LOGGER.error("%s", error)
        return _make_error_response(_STATUS_BY_ERROR.get(type(error), 422), str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        messages = (
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
            for detail in error.errors()[:10]
        )
        return _make_error_response(422, "; ".join(messages).encode(errors="replace").decode())

    _add_routes(app, trial)
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    return app


def _add_routes(app: FastAPI, trial: LiveTrial) -> None:
    """Add the routes, whose function names and docstrings are part of the OpenAPI schema.

    The trial's lock serialises requests anyway, so only those that build a policy run in a worker
    thread. FastAPI and the trial validate requests with the same models.
    """

    @app.post("/decisions")
    async def decide(request: schemas.DecisionRequest) -> schemas.Answer:
        """Stored before it is answered. A repeat gets the first answer."""
        if trial.is_ready_for(request.participant):
            return trial.decide(**vars(request))
        return await asyncio.to_thread(trial.decide, **vars(request))

    @app.post("/outcomes")
    async def report_outcome(request: schemas.OutcomeReport) -> dict[str, bool]:
        """What followed a decision, or a night's values. Send it again to correct it."""
        trial.report_outcome(**vars(request))
        return _STORED_RESPONSE

    @app.post("/participants")
    async def enrol(request: schemas.Enrolment) -> schemas.Participant:
        return trial.enrol(**vars(request))

    @app.post("/status")
    async def set_status(request: schemas.StatusChange) -> schemas.Participant:
        """Pause, resume or withdraw a participant, or change their time zone."""
        return trial.set_status(**vars(request))

    @app.post("/own-decisions")
    async def report_decision(request: schemas.OwnDecision) -> schemas.Answer:
        """A decision that the app made by itself, in an outage."""
        return trial.report_decision(**vars(request))

    @app.post("/deliveries")
    async def report_delivery(request: schemas.DeliveryReport) -> dict[str, bool]:
        """A message that was not delivered."""
        trial.report_delivery(**vars(request))
        return _STORED_RESPONSE

    @app.post("/updates")
    async def update(request: schemas.UpdateRequest) -> schemas.Update:
        """Close a day and learn from it. Without --manual-updates, the clock does this."""
        return await asyncio.to_thread(trial.update, request.date)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """It needs no token, and is 503 without the database."""
        try:
            return {"status": "ok" if trial.is_healthy() else "update failed"}
        except schemas.DatabaseUnavailableError:
            raise schemas.DatabaseUnavailableError("The database cannot be reached.") from None


def check_token(token: str, host: str) -> None:
    """Raise `InputError` if `token` is empty, or too short for a `host` that is not loopback."""
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    if len(token) < (1 if is_local else _MIN_PUBLIC_TOKEN_LENGTH):
        raise InputError(
            f"Set JITAIKIT_TOKEN to a secret of at least {_MIN_PUBLIC_TOKEN_LENGTH} characters, as "
            "from: python -c 'import secrets; print(secrets.token_urlsafe())'"
        )


def run_server(
    trial: LiveTrial,
    token: str,
    host: str,
    port: int,
    poll_interval_seconds: float = 1.0,
    **tls_options: Any,
) -> None:
    """Serve `trial` until the process is stopped. `tls_options` are passed to `uvicorn.run`."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    app = create_app(trial, token, poll_interval_seconds)
    uvicorn.run(
        app, host=host, port=port, access_log=False, server_header=False, ws="none", **tls_options
    )
