"""A Jupyter notebook as one Python text, and the way back.

Magics are masked line for line, so that positions survive. Fixed cells are spliced into the file's own JSON text,
so that nothing else in it changes.
"""

from __future__ import annotations

import ast
import codecs
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_SEPARATOR = "# drygpu: next cell"
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_COLON = re.compile(r"\s*:\s*")
_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "debug", "writefile", "python", "python3")
_MAGIC = re.compile(
    r"(?P<indent>\s*)(?:"
    r"(?P<timed>%time(?:it)?\s+(?:-\w\s*\d*\s+)*)(?=\w)"
    r"|(?P<target>[\w, ]+=\s*)[%!]"
    r"|[%!?]"
    r"|[\w.*]+\?\??\s*$"
    r"|(?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv|env|run|load_ext|matplotlib)\s+[\w./~$-]"
    r")"
)
_MASK = re.compile(r"^(\s*)(.*)  # drygpu: magic (\d+)$")


class NotebookError(ValueError):
    def __init__(self, reason: str, line: int = 1) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class _Cell:
    number: int  # among all cells, from 1
    span: tuple[int, int]  # of its "source" value in the JSON text
    file_lines: list[int]  # for each line of code
    code: str


class Notebook:
    def __init__(self, content: bytes) -> None:
        self._mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        self._magics: list[tuple[str, bool]] = []  # what each mask hides, and whether code follows it
        try:
            self._json = content.decode("utf-8-sig")
            self._cells = list(self._read_cells(json.loads(self._json)))
        except json.JSONDecodeError as error:
            raise NotebookError(f"it is not valid JSON: {error.msg}", error.lineno) from error
        except UnicodeDecodeError as error:
            raise NotebookError("it is not UTF-8, as a notebook must be") from error
        except (KeyError, TypeError, AttributeError, StopIteration, RuntimeError) as error:
            raise NotebookError("it is not a notebook of format 4, with a list of cells") from error
        self.code = f"\n{_SEPARATOR}\n".join(cell.code for cell in self._cells) + "\n"

    def locate(self, line: int) -> tuple[int, str]:
        """For a line of `code`: its line in the file, and where a person finds it."""
        for cell in self._cells:
            count = len(cell.file_lines)
            if line <= count + 1 or cell is self._cells[-1]:
                line = min(line, count)
                return cell.file_lines[line - 1], f"cell {cell.number}, line {line}"
            line -= count + 1
        return 1, "no cell"

    def with_code(self, code: str) -> bytes:
        """The file's content with `code`, an edited copy of `self.code`, in its cells."""
        text = self._json
        pieces = re.split(rf"\n[ \t]*{_SEPARATOR}\n", code.removesuffix("\n"))
        for cell, piece in reversed(list(zip(self._cells, pieces, strict=True))):
            if piece != cell.code:
                start, end = cell.span
                source = "\n".join(map(self._unmask, piece.split("\n")))
                text = text[:start] + _written_like(text[start:end], source) + text[end:]
        return self._mark + text.encode()

    def _read_cells(self, document: Any) -> Iterator[_Cell]:
        language = document.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        sources = self._source_values()
        line, counted = 1, 0
        for number, cell in enumerate(document["cells"] if "python" in language.lower() else (), 1):
            start, end = next(span for span, value in sources if value == cell["source"])
            if cell["cell_type"] != "code":
                continue
            file_lines = []
            for string in _STRING.finditer(self._json, start, end):
                line += self._json.count("\n", counted, string.start())
                counted = string.start()
                file_lines += [line] * json.loads(string[0]).count("\n")
            lines = re.split(r"\r\n|\r|\n", "".join(cell["source"]))
            file_lines += [line] * (len(lines) - len(file_lines))
            yield _Cell(number, (start, end), file_lines, self._mask_cell(lines))

    def _source_values(self) -> Iterator[tuple[tuple[int, int], Any]]:
        decoder = json.JSONDecoder()
        for string in _STRING.finditer(self._json):
            if string[0] == '"source"' and (colon := _COLON.match(self._json, string.end())):
                value, end = decoder.raw_decode(self._json, colon.end())
                yield (colon.end(), end), value

    def _mask_cell(self, lines: list[str]) -> str:
        magic = re.match(r"\s*%%(\w+)", "\n".join(lines))
        if magic and magic[1] not in _PYTHON_CELL_MAGICS:
            return "\n".join(self._mask(line, "", "#") for line in lines)
        masked: list[str] = []
        continued = False
        for line in lines:
            match = _MAGIC.match(line)
            if continued:
                masked.append(self._mask(line, "", "#"))
            elif match is None or _is_inside_statement(masked):
                masked.append(line)
                continue
            elif match["timed"]:
                masked.append(self._mask(match["timed"], match["indent"], line[match.end() :], is_prefix=True))
            else:
                stand_in = f"{match['target']}get_ipython()" if match["target"] else "pass"
                masked.append(self._mask(line, match["indent"], stand_in))
            continued = line.endswith("\\")
        return "\n".join(masked)

    def _mask(self, magic: str, indent: str, stand_in: str, *, is_prefix: bool = False) -> str:
        self._magics.append((magic, is_prefix))
        return f"{indent}{stand_in}  # drygpu: magic {len(self._magics) - 1}"

    def _unmask(self, line: str) -> str:
        match = _MASK.match(line)
        if match is None:
            return line
        hidden, is_prefix = self._magics[int(match[3])]
        return match[1] + hidden + match[2] if is_prefix else hidden


def _is_inside_statement(lines: list[str]) -> bool:
    """Whether a next line would continue a bracket or a string, where `% 2` and `!= 0` are not magics."""
    if lines and lines[-1].endswith("\\"):
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse("\n".join(lines))
    except SyntaxError as error:
        return "never closed" in error.msg or "unterminated triple" in error.msg
    except (ValueError, MemoryError):
        pass  # reported when the whole notebook is parsed
    return False


def _written_like(old: str, source: str) -> str:
    """`source` as JSON, laid out like the value that it replaces."""
    if "\\r\\n" in old:
        source = source.replace("\n", "\r\n")
    escaped = old.isascii() and not source.isascii()
    if old.startswith('"'):
        return json.dumps(source, ensure_ascii=escaped)
    inside = old[1:-1]
    before, after = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
    lines = [json.dumps(line, ensure_ascii=escaped) for line in re.findall(r"[^\n]*\n|[^\n]+", source)]
    return f"[{before}{f',{before}'.join(lines)}{after}]"
