"""The Jupyter server extension: it turns files into views, and kernels' paths into its own."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado import web

from jitviz.errors import FormatError, JitvizError, UsageError
from jitviz.views.lab import REQUEST

READ_SECONDS = 300


class _Handler(APIHandler):
    auth_resource = "contents"

    @property
    def root(self) -> Path:
        return Path(self.contents_manager.root_dir)

    async def served_file(self, path: str) -> Path:
        """The file at a path from the root, if the file browser would open it too."""
        file = Path(os.path.normpath(self.root / path))
        with suppress(ValueError, OSError, web.HTTPError):
            inside = file.relative_to(self.root).as_posix()
            await ensure_async(self.contents_manager.get(inside, content=False))
            if file.is_file():
                return file
        raise UsageError(f"{path} is not among the files on this server's disk.")


class ViewHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        path = self.get_query_argument("path", strip=False)
        try:
            await self.finish(await asyncio.to_thread(_view, await self.served_file(path), path))
        except JitvizError as error:
            self.set_status(422 if isinstance(error, FormatError) else 404)
            await self.finish({"message": str(error)})


def _view(file: Path, name: str) -> bytes:
    # In a process of its own, a model can neither bloat nor crash the server. With -P,
    # no Python file that lies about is imported.
    command = [sys.executable, "-P", "-X", "utf8", "-m", "jitviz.views.lab.file_view", str(file)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=READ_SECONDS)
    except subprocess.TimeoutExpired:
        raise FormatError(f"{name} was not read in {READ_SECONDS} s.") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"The reader ended with status {done.returncode}."
        raise FormatError(cause.replace(str(file), name))
    return done.stdout


class LocateHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        """The path from the root of a file that a kernel knows by its absolute path, or null."""
        await self.finish({"path": await self.locate(self.get_query_argument("path", strip=False))})

    async def locate(self, path: str) -> str | None:
        # The root may be reached through a link, and a link inside it may lead out.
        for resolve in (os.path.normpath, os.path.realpath):
            with suppress(ValueError, UsageError):
                inside = Path(resolve(self.root / path)).relative_to(resolve(self.root)).as_posix()
                await self.served_file(inside)
                return inside
        return None


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    base = url_path_join(server.base_url, "jitviz")
    routes = [(f"{base}/view", ViewHandler), (f"{base}/locate", LocateHandler)]
    server.web_app.add_handlers(".*$", routes)
    # The panel's polling is no activity: it neither marks a busy kernel idle nor puts off culling.
    getattr(server.kernel_manager, "untracked_message_types", []).append(REQUEST)
