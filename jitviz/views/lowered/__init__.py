"""The debug-handle view: of a lowered module, its debug info, or a debugger."""
