"""The workspace tools, in the order in which they are listed."""

from keyvm.mcp.tools import (
    commands,
    files,
    git,
    lifecycle,
    policies,
    ports,
    revisions,
    states,
    templates,
    terminals,
    volumes,
)

TOOLS = [
    # Some test clients call the first tool that they see, so it is a harmless one.
    lifecycle.workspace_list,
    lifecycle.workspace_open,
    lifecycle.workspace_status,
    lifecycle.workspace_suspend,
    lifecycle.workspace_resume,
    lifecycle.workspace_fork,
    lifecycle.operation_wait,
    commands.exec_command,
    commands.exec_read,
    commands.exec_cancel,
    files.read_file,
    files.write_file,
    files.list_files,
    files.search_files,
    files.edit_file,
    files.delete_file,
    commands.workspace_exec_start,
    commands.workspace_exec_input,
    terminals.list_processes,
    terminals.signal_process,
    terminals.terminal_open,
    terminals.terminal_send,
    terminals.terminal_read,
    terminals.terminal_close,
    git.git_clone,
    git.git_status,
    git.git_commit,
    ports.workspace_expose_port,
    ports.workspace_list_ports,
    ports.workspace_close_port,
    ports.workspace_port_link,
    states.workspace_checkpoint,
    states.workspace_list_checkpoints,
    states.workspace_rollback,
    states.workspace_resize,
    states.workspace_upgrade,
    policies.workspace_keepalive,
    templates.template_get,
    templates.template_build,
    volumes.volume_open,
]
# For the program around an agent. They can always be called, but are listed only on request.
UNLISTED_TOOLS = [
    lifecycle.workspace_get,
    lifecycle.workspace_suspend_progress,
    lifecycle.workspace_suspend_cancel,
    policies.workspace_idle,
    policies.workspace_set_idle_policy,
    policies.workspace_set_labels,
    policies.workspace_set_retention,
    files.read_sealed_files,
    templates.template_languages,
    volumes.volume_list,
]
# Listed on request too, or when the server's mode is file_first.
FILE_FIRST_TOOLS = [revisions.workspace_revisions, revisions.workspace_diff, revisions.workspace_restore]
TEMPLATE_BUILD = templates.template_build
WORKSPACE_HINT = lifecycle.workspace_hint
