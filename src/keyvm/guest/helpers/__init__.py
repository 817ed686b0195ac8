"""The desktop's and the browser's own programs.

They run as the user, on the template's Python and Debian's libraries, so the agent never imports them.
"""
