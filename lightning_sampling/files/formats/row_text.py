"""Gather the text of one row, and refuse it as soon as it passes `load.max_row_bytes`."""

from lightning_sampling.config.load import FileOptions
from lightning_sampling.files.data_file import DataFile


class RowText:
    """It is held and measured as UTF-8: in a string, one emoji makes every character four bytes.

    `fix` ends the message, after the advice to raise the limit.
    """

    def __init__(self, file: DataFile, unit: str, fix: str) -> None:
        self._file, self._unit, self._fix = file, unit, fix
        self.limit = file.options(FileOptions).max_row_bytes
        self._bytes, self._line = bytearray(), 0
        self.sure_length = self.limit // 4
        """So many characters fit, whichever they are."""

    def __len__(self) -> int:
        return len(self._bytes)

    def __str__(self) -> str:
        return self._bytes.decode(errors="surrogatepass")

    def clear(self) -> None:
        self._bytes = bytearray()

    def add(self, text: str, line: int) -> None:
        if not self._bytes:
            self._line = line
        self._bytes += text.encode(errors="surrogatepass")
        line_end = self._bytes.endswith((b"\r", b"\n")) + self._bytes.endswith(b"\r\n")
        if len(self._bytes) - line_end > self.limit:
            self.clear()
            raise self._file.error(
                f"the {self._unit} that starts here has more than the {self.limit:,} bytes of "
                f"load.max_row_bytes. Raise that, or {self._fix}.",
                self._line,
            )

    def finish(self, text: str, line: int) -> str:
        """The whole row, of which this is the last or the only part. The next may then begin."""
        if not self._bytes and len(text) <= self.sure_length:
            return text
        self.add(text, line)
        whole, self._bytes = self._bytes, bytearray()
        return whole.decode(errors="surrogatepass")
