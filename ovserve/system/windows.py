"""The calls of Windows's own that `posix` uses in place of those that it lacks."""

import ctypes
import weakref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT
from typing import Any

_api: Any = ctypes  # its Windows names have no types on other systems
_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE, _PAGE_READWRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x1, 0x100
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_FILE_BASIC_INFO, _VIRTUAL_TERMINAL = 0, 4
_SIZE = ctypes.c_size_t


def _function(name: str, result: type, *parameters: type, must_succeed: bool = True) -> Any:
    def check(outcome: int | None, *_: object) -> int | None:
        if must_succeed and not outcome:
            raise _api.WinError(_api.get_last_error())
        return outcome

    function = _api.WinDLL("kernel32", use_last_error=True)[name]
    function.restype, function.argtypes, function.errcheck = result, parameters, check
    return function


_allocate = _function("VirtualAlloc", LPVOID, LPVOID, _SIZE, DWORD, DWORD)
_free = _function("VirtualFree", BOOL, LPVOID, _SIZE, DWORD)
_unlock = _function("VirtualUnlock", BOOL, LPVOID, _SIZE, must_succeed=False)
_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPVOID)
_limit_job = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
_assign = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_end_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
_open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_close = _function("CloseHandle", BOOL, HANDLE)
_file_information = _function("GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
_get_console_mode = _function("GetConsoleMode", BOOL, HANDLE, LPVOID, must_succeed=False)
_set_console_mode = _function("SetConsoleMode", BOOL, HANDLE, DWORD, must_succeed=False)


def reserve(size: int) -> Any:
    """A buffer of addresses alone: touching a page before `commit` ends the process."""
    address = _allocate(None, size, _MEM_RESERVE, _PAGE_READWRITE)
    pages = (ctypes.c_byte * size).from_address(address)
    weakref.finalize(pages, _free, address, 0, _MEM_RELEASE).atexit = False  # a kernel may still be running
    return pages


def commit(address: int, length: int) -> None:
    _allocate(address, length, _MEM_COMMIT, _PAGE_READWRITE)


def decommit(address: int, length: int) -> None:
    _free(address, length, _MEM_DECOMMIT)


def trim(address: int, length: int) -> None:
    """Unlocking pages that aren't locked reports a failure, and takes them out of the working set."""
    _unlock(address, length)


def change_time(descriptor: int) -> int:
    times = (ctypes.c_int64 * 5)()  # of creation, access, writing and change; then the attributes
    _file_information(_handle(descriptor), _FILE_BASIC_INFO, times, ctypes.sizeof(times))
    return int(times[3])


def allow_escapes(descriptor: int) -> bool:
    handle, mode = _handle(descriptor), DWORD()
    return bool(
        _get_console_mode(handle, ctypes.byref(mode)) and _set_console_mode(handle, mode.value | _VIRTUAL_TERMINAL)
    )


def has_library(name: str) -> bool:
    try:
        return bool(_api.WinDLL(name))
    except OSError:
        return False


class Job:
    """A process and all that it starts from now on. They end when this process does."""

    def __init__(self, pid: int) -> None:
        self._handle = _create_job(None, None)
        weakref.finalize(self, _close, self._handle)
        limits = (DWORD * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times
        limits[4] = _KILL_ON_JOB_CLOSE
        _limit_job(self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        process = _open_process(_PROCESS_TERMINATE | _PROCESS_SET_QUOTA, False, pid)
        try:
            _assign(self._handle, process)
        finally:
            _close(process)

    def kill(self) -> None:
        _end_job(self._handle, 1)


def _handle(descriptor: int) -> int:
    import msvcrt

    return int(msvcrt.get_osfhandle(descriptor))  # type: ignore[attr-defined]
