"""Ray's Jobs REST API.

Ray's own client waits for ever on an address that does not answer, lets RAY_ADDRESS override the address that it was
given, and cannot download a file.
"""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import requests

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors.ray.address import NODE_ID
from orchestrator.secrets import redact

OLDEST_RAY = (2, 56)

_CONNECT_S = 8
_TOKEN_ADVICE = (
    "Print it on the head with `ray get-auth-token`, and put it in RAY_AUTH_TOKEN or ~/.ray/auth_token on this machine."
)


class Unreachable(OrchestratorError):
    """The address gave no answer, or none from Ray. It may come back."""


@dataclass(frozen=True)
class RayJob:
    id: str
    status: str
    """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    message: str
    exit_code: int | None
    node_id: str | None

    @property
    def ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


class JobsClient:
    def __init__(self, address: str) -> None:
        """Connect, and refuse an address at which no usable Ray answers."""
        self.address = _http_address(address)
        self.shown_address = redact(self.address)
        self._session = requests.Session()
        self._session.headers.update(_extra_headers())
        try:
            self.ray_version = self._introduce()
        except Unreachable as error:
            raise InputError(
                f"{error} Give the cluster's Jobs address, as in http://HEAD:8265 (6379 is not it). By default it "
                "listens on the head alone: forward it, as with `ssh -L 8265:localhost:8265 HEAD`."
            ) from None
        major_and_minor = tuple(int(number) for number in re.findall(r"\d+", self.ray_version)[:2])
        if major_and_minor < OLDEST_RAY:
            oldest = ".".join(map(str, OLDEST_RAY))
            raise InputError(
                f"{self.shown_address}: Ray version mismatch. The cluster runs Ray {self.ray_version}, and sweeps need "
                f"{oldest} or later. Install 'ray[default,train,tune]>={oldest}' on every node, and restart Ray."
            )

    def upload(self, package: bytes, name: str | None = None) -> str:
        """Upload a zip file, or the wheel `name`, unless the cluster has it already. Return its URI."""
        name = name or f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:40]}.zip"
        path = f"/api/packages/gcs/{quote(name)}"
        if not self._request("GET", path, accept=(404,)).ok:
            self._request("PUT", path, data=package, timeout_s=600)
        return f"gcs://{name}"

    def start(self, job_id: str, entrypoint: str, runtime_env: dict[str, Any], node_id: str | None = None) -> None:
        request: dict[str, Any] = {"submission_id": job_id, "entrypoint": entrypoint, "runtime_env": runtime_env}
        if node_id:
            request["entrypoint_label_selector"] = {NODE_ID: node_id}
        self._request("POST", "/api/jobs/", json=request, timeout_s=120)

    def job(self, job_id: str) -> RayJob | None:
        """Return a job's present state, or None if the cluster does not know it."""
        response = self._request("GET", _job_path(job_id), accept=(404,))
        if not response.ok:
            return None
        details = response.json()
        return RayJob(
            id=details.get("submission_id") or job_id,
            status=details["status"],
            message=details.get("message") or "",
            exit_code=details.get("driver_exit_code"),
            node_id=details.get("driver_node_id"),
        )

    def logs(self, job_id: str) -> str:
        """Return the job's whole log. It is empty before the job has a node, and after that node is lost."""
        response = self._request("GET", f"{_job_path(job_id)}/logs", accept=(400, 404, 500))
        return str(response.json()["logs"]) if response.ok else ""

    def stop(self, job_id: str) -> None:
        self._request("POST", f"{_job_path(job_id)}/stop", accept=(404,))

    def delete(self, job_id: str) -> None:
        self._request("DELETE", _job_path(job_id), accept=(404,))

    def download(self, node_id: str, filename: str, into: BinaryIO) -> None:
        """Download a file of a node's `logs` folder. Ray may cut it short and still report success."""
        query = {"node_id": node_id, "filename": filename, "lines": -1, "timeout": 3600}
        try:
            with self._request("GET", "/api/v0/logs/file", params=query, stream=True) as response:
                into.writelines(response.iter_content(1 << 20))
        except requests.RequestException:
            raise Unreachable(f"{self.shown_address}: the connection broke.") from None

    def _introduce(self) -> str:
        """Return the cluster's version of Ray, and from now on send the token if it asks for one."""
        # Without the token first: a cluster with authentication off refuses one, and a stranger should not get it.
        response = self._request("GET", "/api/version", accept=range(400, 600), timeout_s=_CONNECT_S)
        if response.status_code == 401:
            token, source = _token()
            if not token:
                raise InputError(
                    f"{self.shown_address} asks for an authentication token, and none is here. {_TOKEN_ADVICE}"
                )
            # Where Authorization is taken by a proxy's own login, Ray reads this other header.
            taken = "Authorization" in self._session.headers or urlsplit(self.address).password
            self._session.headers["X-Ray-Authorization" if taken else "Authorization"] = f"Bearer {token}"
            response = self._request("GET", "/api/version", accept=range(400, 600), timeout_s=_CONNECT_S)
            if response.status_code in (401, 403):
                raise InputError(
                    f"{self.shown_address} refused the authentication token from {source}. {_TOKEN_ADVICE}"
                )
        try:
            return str(response.json()["ray_version"])
        except (ValueError, KeyError, TypeError):
            raise Unreachable(
                f"{self.shown_address} answers (HTTP {response.status_code}), but not as Ray does."
            ) from None

    def _request(
        self, method: str, path: str, accept: range | tuple[int, ...] = (), timeout_s: float = 30, **options: Any
    ) -> requests.Response:
        """Send a request. An error status raises, unless it is one of those to `accept`."""
        try:
            response = self._session.request(method, self.address + path, timeout=(_CONNECT_S, timeout_s), **options)
        except requests.exceptions.SSLError:
            raise Unreachable(f"{self.shown_address}: TLS failed. Use http://, or set REQUESTS_CA_BUNDLE.") from None
        except requests.RequestException as error:
            how = "no answer in time" if isinstance(error, requests.Timeout) else "cannot connect"
            raise Unreachable(f"{self.shown_address}: {how}.") from None
        if response.ok or response.status_code in accept:
            return response
        last_line = "".join(response.text.strip().splitlines()[-1:])[:500]
        failure = Unreachable if response.status_code >= 500 else OrchestratorError
        raise failure(f"{self.shown_address} answered {response.status_code}: {redact(last_line)}")


def _job_path(job_id: str) -> str:
    return f"/api/jobs/{quote(job_id, safe='')}"


def _http_address(address: str) -> str:
    """Complete the user's address to a URL. A bare host gets Ray's default port."""
    has_scheme = "://" in address
    url = address if has_scheme else f"http://{address}"
    url = url.strip().partition("#")[0].rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and address != "auto":
            is_complete = parts.port or parts.path or has_scheme
            return url if is_complete else f"{url}:8265"
    raise InputError(f"--address {redact(address)}: this is not a Jobs address. Write it like http://HEAD:8265.")


def _token() -> tuple[str, str]:
    """Return the authentication token and where it came from, looking in the same places and order as Ray."""
    source = "RAY_AUTH_TOKEN"
    token = os.environ.get(source, "")
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        source = named or "~/.ray/auth_token"
        try:
            token = Path(source).expanduser().read_text(errors="replace")
        except OSError as error:
            if named:
                raise InputError(f"RAY_AUTH_TOKEN_PATH: cannot read the token in {named}: {error.strerror}.") from None
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise InputError(f"{source} holds more than a token. {_TOKEN_ADVICE}")
    return token.strip(), source


def _extra_headers() -> dict[str, str]:
    """Return the headers in RAY_JOB_HEADERS, which `ray job` sends too, for clusters behind a proxy."""
    try:
        return {name: str(value) for name, value in json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}").items()}
    except (ValueError, AttributeError):
        raise InputError('RAY_JOB_HEADERS must be a JSON object, like {"Name": "value"}.') from None
