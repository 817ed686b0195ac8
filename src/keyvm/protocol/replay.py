"""How the agent raises a file event in the guest for a change that the host has made, and changes nothing.

Neither guest kernel hears of such changes. So the agent makes a call that would raise the event, in a form
that the mount guard or the patched gVisor knows, and answers with success without carrying it out.
"""

# A symbolic link of this name announces that the next calls on its target, a name in the same folder, are
# such calls. The link is never made. The target starts with one of the marks below, or is WITHDRAWN.
ANNOUNCEMENT = ".keyvm-replay"
CREATED = "+"
DELETED = "-"
WITHDRAWN = "."
# Setting only a file's time of modification, to this value, raises IN_MODIFY on a real kernel.
MODIFIED_NS = 1_803_124_077_803_124_077
# On gVisor, root's chown to this group plus a mask of events raises those events.
EVENT_GROUP = 0x6B76 << 16
