"""Decide whether an error in reading or changing a row is that row's fault.

Any other error would strike good rows too, and passing over them would hide it.
"""

import errno
import re

from lightning_sampling.files.raw import FileChangedError
from lightning_sampling.files.remote import find_error_response

_OF_THE_JOB = MemoryError, ImportError, NameError, FileChangedError
_OF_THE_JOB_BY_NAME = re.compile("Connect|Disconnect|Timeout|Network|Credential|OutOfMemory")
"""Each network client has exception classes of its own, so they are known by their names."""
_OF_ONE_FILE = None, errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EINVAL
_OF_ONE_URL = 404, 410


def is_fault_of_row(error: BaseException) -> bool:
    """Return whether neither an error nor any of its causes is a failure of the whole job."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and all(link is not earlier for earlier in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return not any(map(_is_of_the_job, chain))


def _is_of_the_job(error: BaseException) -> bool:
    if answer := find_error_response(error):
        return answer.status not in _OF_ONE_URL
    return (
        isinstance(error, _OF_THE_JOB)
        or any(_OF_THE_JOB_BY_NAME.search(kind.__name__) for kind in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno not in _OF_ONE_FILE)
        or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))
    )
