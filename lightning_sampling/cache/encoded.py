"""Pictures, sounds and films as their files, which can be compared without decoding them.

Such a file has the form in which `datasets` stores it: `{"bytes": ..., "path": ...}`.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any


def is_media_file(value: object) -> bool:
    """Return whether a value is a picture, a sound or a film that has not been decoded."""
    return type(value) is dict and value.keys() == {"bytes", "path"}


def decode_media(feature: str, content: bytes) -> Any:
    """Decode a file's bytes with the feature of `datasets` that has this name, such as `Image`."""
    import datasets

    return getattr(datasets, feature)().decode_example(_keep_encoded(feature, content))


@dataclass(frozen=True)
class EncodedMedia:
    """A value that is pickled as its file's bytes, and decoded when it is unpickled."""

    feature: str
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_media, (self.feature, self.content)


def unpickle_without_decoding(pickled: bytes) -> Any:
    """Load a pickle, and give each `EncodedMedia` in it as its file."""
    return _Unpickler(io.BytesIO(pickled)).load()


def _keep_encoded(feature: str, content: bytes) -> dict[str, Any]:
    return {"bytes": content, "path": None}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _keep_encoded if found is decode_media else found
