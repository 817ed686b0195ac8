"""Saving processes that hold a file which has lost its name.

gVisor saves an open, mapped or watched file, a running program and a working folder as a name in a folder,
and a restore opens that name again. So each file whose name is gone gets a stand-in on the machine's disk,
and the saved kernel is changed to open that instead. The stand-ins are unlinked as soon as it has.
"""
