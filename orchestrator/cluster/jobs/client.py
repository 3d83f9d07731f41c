"""Ray's Jobs client, with deadlines and with errors of one line."""

import json
import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import requests
from ray.exceptions import AuthenticationError

from analysis.io.redaction import redact
from orchestrator.cluster.ray_internals import job_client
from orchestrator.cluster.session import environment
from orchestrator.errors import ConfigError, RunError

T = TypeVar("T")
_COMMAND = "ensemblage.command"
_CONNECT_SECONDS, _ANSWER_SECONDS, _UPLOAD_SECONDS = 10, 60, 1800
_OUTAGE_SECONDS = 120.0
# Ray sends the whole log each time, so a long one is asked for less often.
_POLL_SECONDS, _LOG_BYTES_PER_SECOND = 0.5, 100_000
STOP_SECONDS = 120


@dataclass(frozen=True)
class JobState:
    id: str
    status: str
    """pending, running, succeeded, failed or stopped."""
    command: str | None
    started: float | None
    exit_code: int | None
    message: str

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def exit_status(self) -> int:
        """Ours, for this job: unlike Ray's own command, a stopped job is no success."""
        if self.status in ("failed", "stopped"):
            return 2 if self.exit_code == 2 else 1
        return 0

    def describe(self) -> str:
        if self.status != "failed":
            return f"Job {self.id} {'is ' * (not self.has_ended)}{self.status}."
        if self.exit_code is None:
            return f"Job {self.id} failed: {self.message.strip()}"
        if self.exit_code < 0:
            return f"Job {self.id} was killed by signal {-self.exit_code}."
        return f"Job {self.id} failed with exit status {self.exit_code}."


class _UnreachableError(RunError):
    pass


def _timeouts(method: str) -> tuple[float, float]:
    return (_UPLOAD_SECONDS,) * 2 if method == "PUT" else (_CONNECT_SECONDS, _ANSWER_SECONDS)


class JobServer:
    def __init__(self, address: str | None) -> None:
        self._url, headers = _find_url(address), _headers()
        self.shown = redact(self._url)
        logging.getLogger("ray").setLevel(logging.ERROR)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        try:
            # Ray would prefer its variables to the address that it is given.
            with environment({"RAY_API_SERVER_ADDRESS": self._url}), self._explained():
                self._client = job_client(self._url, _timeouts, headers)
        except RunError as error:
            raise ConfigError(f"{error} Is that the dashboard's port, by default 8265?") from None

    def command_for(self, verb: str, job: str) -> str:
        return shlex.join(["ensemblage", verb, job, "--address", self.shown])

    def submit(self, job: str, entrypoint: str, runtime_env: dict[str, Any], command: str) -> None:
        with self._explained():
            self._client.submit_job(
                submission_id=job,
                entrypoint=entrypoint,
                runtime_env=runtime_env,
                metadata={_COMMAND: command},
            )

    def state(self, job: str) -> JobState:
        with self._explained(job):
            return _state(self._client.get_job_info(requests.utils.quote(job, safe="")))

    def states(self) -> list[JobState]:
        """The jobs that `submit` made, oldest first."""
        with self._explained():
            states = map(_state, self._client.list_jobs())
        return sorted((s for s in states if s.command), key=lambda state: state.started or 0)

    def follow(self, job: str, write: Callable[[str], object]) -> JobState:
        """Passes on the log, from its start until the job has ended."""
        shown = 0
        while True:
            # The state comes first, so that the log of a job that has ended is whole.
            state = self._retrying(self.state, job)
            log = self._retrying(self._log, state)
            if log[shown:]:
                write(log[shown:])
            shown = max(shown, len(log))
            if state.has_ended:
                return state
            time.sleep(_POLL_SECONDS + shown / _LOG_BYTES_PER_SECOND)

    def stop(self, job: str) -> JobState:
        state = self.state(job)
        with self._explained(job):
            self._client.stop_job(state.id)
        deadline = time.monotonic() + STOP_SECONDS + _ANSWER_SECONDS
        while not (state := self._retrying(self.state, job)).has_ended:
            if time.monotonic() > deadline:
                raise RunError(f"Job {job} was told to stop, and is still {state.status}.")
            time.sleep(_POLL_SECONDS)
        return state

    def _log(self, state: JobState) -> str:
        try:
            with self._explained():
                return str(self._client.get_job_logs(state.id))
        except _UnreachableError:
            raise
        except RunError:  # The log went with its node; the state still tells how the job ended.
            return ""

    def _retrying(self, ask: Callable[[Any], T], about: Any) -> T:
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return ask(about)
            except _UnreachableError as error:
                if time.monotonic() > deadline:
                    raise RunError(f"{error} The job itself may still be running.") from None
                time.sleep(4 * _POLL_SECONDS)

    @contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ConfigError(
                f"The cluster at {self.shown} needs its token. Set RAY_AUTH_TOKEN to it, or "
                "RAY_AUTH_MODE=disabled if the cluster uses none."
            ) from None
        except OSError:  # Includes all that requests raises.
            raise _UnreachableError(f"No Ray Jobs server answers at {self.shown}.") from None
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            cause = redact(" ".join(str(error).split())).rstrip(".")[:300]
            if job is not None and "status code 404" in cause:
                raise ConfigError(f"The cluster at {self.shown} has no job '{job}'.") from None
            passing = any(f"status code {code}" in cause for code in (502, 503, 504))
            kind = _UnreachableError if passing else RunError
            raise kind(f"The request to {self.shown} failed: {cause}.") from None


def _find_url(address: str | None) -> str:
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address or address in ("auto", "local"):
        raise ConfigError("Name the cluster's dashboard: --address http://HEAD:8265.")
    url = address if "://" in address else f"http://{address}"
    if not url.startswith(("http://", "https://")):
        raise ConfigError(
            f"{redact(address)} is not a dashboard's address, such as http://HEAD:8265."
        )
    return url.rstrip("/")


def _headers() -> dict[str, str]:
    """Ray's own command reads RAY_JOB_HEADERS, but its Python client does not."""
    try:
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        is_valid = all(
            re.fullmatch(r"[\w-]+: [!-~][ -~]*", k + ": " + v) for k, v in headers.items()
        )
    except (ValueError, AttributeError, TypeError):
        is_valid = False
    if not is_valid:  # Checked here, since the error of requests would show a credential.
        raise ConfigError('RAY_JOB_HEADERS must be JSON like {"NAME": "VALUE"}.')
    return dict(headers)


def _state(details: Any) -> JobState:
    return JobState(
        id=details.submission_id or details.job_id,
        status=details.status.value.lower(),
        command=(details.metadata or {}).get(_COMMAND),
        started=details.start_time and details.start_time / 1000,
        exit_code=details.driver_exit_code,
        message=redact(details.message or ""),
    )
