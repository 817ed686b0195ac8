"""What keyvm needs from Windows."""

import ctypes

_HYPERVISOR_PRESENT = 0


def has_hypervisor_platform() -> bool:
    """Ask WHvGetCapability. Its library is missing while the optional feature is off."""
    is_present = ctypes.c_int()
    try:
        ask = ctypes.CDLL("WinHvPlatform.dll").WHvGetCapability
    except OSError:
        return False
    failure = ask(_HYPERVISOR_PRESENT, ctypes.byref(is_present), ctypes.sizeof(is_present), None)
    return not failure and bool(is_present.value)
