"""The JupyterLab extension's Python: one side in the kernel, and one in the Jupyter server."""

# The type of the extension's kernel messages, and of their replies.
REQUEST = "jitviz_request"
REPLY = "jitviz_reply"
# Goes up when a request or reply changes: the kernel and JupyterLab may be installed apart.
PROTOCOL = 2
