"""The Jupyter server extension: it turns files into views, and kernels' paths into its own."""

import asyncio
import subprocess
import sys
from pathlib import Path
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from jitviz.views.lab import REQUEST

READ_SECONDS = 300


class _Handler(APIHandler):
    auth_resource = "contents"

    @property
    def root(self) -> Path:
        return Path(self.contents_manager.root_dir).resolve()

    async def served_file(self, path: str) -> Path:
        """The file at a path from the root, if it is inside it and the file browser has it."""
        try:
            file = (self.root / path).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise web.HTTPError(404, "%s is not a file's name.", repr(path)) from error
        if not file.is_relative_to(self.root):
            message = "%s leads outside the server's root folder. Open it with jv.load instead."
            raise web.HTTPError(404, message, path)
        await ensure_async(self.contents_manager.get(path, content=False))
        if not file.is_file():
            raise web.HTTPError(404, "%s is not a file on the server's disk.", path)
        return file


class ViewHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        path = self.get_query_argument("path", strip=False)
        file = await self.served_file(path)
        # In a process of its own, a model can neither bloat nor crash the server. With -P,
        # no Python file that lies about is imported.
        command = [sys.executable, "-P", "-m", "jitviz.views.lab.file_view", str(file)]
        try:
            done = await asyncio.to_thread(
                subprocess.run, command, capture_output=True, timeout=READ_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise web.HTTPError(422, "%s was not read in %s s.", path, READ_SECONDS) from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else f"The reader ended with status {done.returncode}."
            raise web.HTTPError(422, "%s", cause.replace(str(file), path))
        await self.finish(done.stdout)


class LocateHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        """The path from the root of a file that a kernel knows by its absolute path, or null."""
        try:
            file = (self.root / self.get_query_argument("path", strip=False)).resolve()
            path: str | None = file.relative_to(self.root).as_posix()
            await self.served_file(path or "")
        except (OSError, RuntimeError, ValueError, web.HTTPError):
            path = None
        await self.finish({"path": path})


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.base_url, "jitviz")
    routes = [(f"{base}/view", ViewHandler), (f"{base}/locate", LocateHandler)]
    server.web_app.add_handlers(".*$", routes)
    # The panel's polling is no activity: it neither marks a busy kernel idle nor puts off culling.
    getattr(server.kernel_manager, "untracked_message_types", []).append(REQUEST)
