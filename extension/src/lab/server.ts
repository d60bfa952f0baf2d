/** Requests to `jitviz.views.lab.server`. */
import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const NOT_LOADED = "jitviz's server extension is not running. Restart JupyterLab after installing.";

export async function askServer<Answer>(
  settings: ServerConnection.ISettings,
  endpoint: "view" | "locate",
  path: string,
): Promise<Answer> {
  const url = URLExt.join(settings.baseUrl, "jitviz", endpoint);
  const query = URLExt.objectToQueryString({ path });
  const response = await ServerConnection.makeRequest(url + query, {}, settings);
  if (response.ok) return response.json();
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.message ?? (response.status === 404 ? NOT_LOADED : response.statusText));
}
