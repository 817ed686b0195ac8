"""The write guard: a process beside a gVisor machine's jail that judges the kernel's writes to the host.

It enforces the disk's quota, keeps appends atomic and hard links whole, and applies the mount guard's rules.
It also lets a large read or write be stopped halfway.
"""
