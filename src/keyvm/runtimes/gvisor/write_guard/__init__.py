"""The warden of a gVisor machine: a process beside the jail that judges the kernel's writes to the host.

It holds the disk to its size, keeps hard links whole, and applies the rules of host folders.
"""
