"""Turns one x86-64 ELF object into a shared library. Run as a script, in place of `ld`.

PoCL from pip brings a compiler but no linker. It calls the system's, with gcc's and libc's
development files, and aborts the process on a machine without them. Its objects need very little
of what a linker does, so we do that here.
"""

import struct
import sys
from pathlib import Path
from typing import NamedTuple

_PAGE = 4096
_LIBRARIES = (b"libc.so.6", b"libm.so.6", b"libgcc_s.so.1")
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

# Names from the ELF specification and its x86-64 supplement.
SHT_SYMTAB, SHT_RELA, SHT_NOBITS = 2, 4, 8
SHF_WRITE, SHF_ALLOC = 1, 2
R_64, R_PC32, R_PLT32, R_RELATIVE, R_PC64, R_GOTPCREL = 1, 2, 4, 8, 24, (9, 41, 42)
DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA = 1, 4, 5, 6, 7
DT_RELASZ, DT_RELAENT, DT_STRSZ, DT_SYMENT = 8, 9, 10, 11
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
READ_EXECUTE, READ_WRITE = 5, 6


class ElfSection(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int  # 0 if another library defines it
    value: int
    size: int


class Library:
    """Code and constants, then writable data. Addresses equal positions in the file."""

    def __init__(self, source: bytes) -> None:
        self._source = source
        header = _HEADER.unpack_from(source)
        table = source[header[6] :][: header[12] * _SECTION.size]
        self._sections = [ElfSection(*fields) for fields in _SECTION.iter_unpack(table)]
        (symbols,) = (section for section in self._sections if section.kind == SHT_SYMTAB)
        self._symbols = [Symbol(*fields) for fields in _SYMBOL.iter_unpack(self._read(symbols))]
        self._names = self._read(self._sections[symbols.link])
        self._image = bytearray(_HEADER.size + 4 * _SEGMENT.size)
        self._starts: dict[int, int] = {}
        # The symbols that the loader sees, after the null one: their new numbers, by their old.
        public = [0, *(i for i, symbol in enumerate(self._symbols) if symbol.info >> 4)]
        self._public = {old: new for new, old in enumerate(public)}
        self._for_loader = bytearray()

    def link(self) -> bytes:
        self._place_sections(SHF_ALLOC)
        # Every symbol gets a slot that holds its address, and a stub that jumps through the slot.
        stubs = self._append(bytes(8 * len(self._symbols)))
        data = self._append(b"", _PAGE)
        slots = self._append(bytes(8 * len(self._symbols)))
        self._place_sections(SHF_ALLOC | SHF_WRITE)
        self._relocate(stubs, slots)
        dynamic = self._append(self._loader_tables())
        end = len(self._image)
        segments = (
            (PT_LOAD, READ_EXECUTE, 0, data, _PAGE),
            (PT_LOAD, READ_WRITE, data, end - data, _PAGE),
            (PT_DYNAMIC, READ_WRITE, dynamic, end - dynamic, 8),
            (PT_GNU_STACK, READ_WRITE, 0, 0, 16),
        )
        shared_x86_64 = (self._source[:16], 3, 62, 1, 0, _HEADER.size, 0, 0)
        head = _HEADER.pack(*shared_x86_64, _HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
        for kind, flags, start, size, alignment in segments:
            head += _SEGMENT.pack(kind, flags, start, start, start, size, size, alignment)
        return head + self._image[len(head) :]

    def _read(self, section: ElfSection) -> bytes:
        if section.kind == SHT_NOBITS:
            return bytes(section.size)
        return self._source[section.offset : section.offset + section.size]

    def _append(self, content: bytes | bytearray, alignment: int = 8) -> int:
        self._image += bytes(-len(self._image) % max(1, alignment)) + content
        return len(self._image) - len(content)

    def _place_sections(self, flags: int) -> None:
        for index, section in enumerate(self._sections):
            if section.flags & (SHF_ALLOC | SHF_WRITE) == flags:
                self._starts[index] = self._append(self._read(section), section.alignment)

    def _address(self, symbol: Symbol) -> int:
        return self._starts.get(symbol.section, 0) + symbol.value

    def _relocate(self, stubs: int, slots: int) -> None:
        for section in self._sections:
            if section.kind != SHT_RELA or section.info not in self._starts:
                continue
            for offset, kind, index, addend in _RELOCATION.iter_unpack(self._read(section)):
                at, symbol = self._starts[section.info] + offset, self._symbols[index]
                stub, slot = stubs + 8 * index, slots + 8 * index
                if kind == R_64:
                    self._write_address_on_load(at, index, addend)
                elif kind in (R_PC32, R_PLT32, R_PC64) and symbol.section:
                    distance = self._address(symbol) + addend - at
                    struct.pack_into("<q" if kind == R_PC64 else "<i", self._image, at, distance)
                elif kind in (R_PLT32, *R_GOTPCREL):
                    self._write_address_on_load(slot, index, 0)
                    struct.pack_into("<2si", self._image, stub, b"\xff\x25", slot - stub - 6)
                    target = stub if kind == R_PLT32 else slot
                    struct.pack_into("<i", self._image, at, target + addend - at)
                else:
                    raise SystemExit(f"Cannot link a relocation of type {kind}.")

    def _write_address_on_load(self, at: int, index: int, addend: int) -> None:
        symbol = self._symbols[index]
        if symbol.section:
            self._for_loader += _RELOCATION.pack(at, R_RELATIVE, 0, self._address(symbol) + addend)
        else:
            self._for_loader += _RELOCATION.pack(at, R_64, self._public[index], addend)

    def _loader_tables(self) -> bytes:
        """Append them, and return the dynamic section that points to them."""
        symbols = [self._symbols[index] for index in self._public]
        table = b"".join(_SYMBOL.pack(*s._replace(value=self._address(s))) for s in symbols)
        # A hash table of one bucket, whose chain runs from the last symbol down to the first.
        hashes = (1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1))
        names, entries = self._names, []
        for library in _LIBRARIES:
            entries.append((DT_NEEDED, len(names)))
            names += library + b"\0"
        entries += [
            (DT_HASH, self._append(struct.pack(f"<{len(hashes)}I", *hashes))),
            (DT_STRTAB, self._append(names)),
            (DT_STRSZ, len(names)),
            (DT_SYMTAB, self._append(table)),
            (DT_SYMENT, _SYMBOL.size),
            (DT_RELA, self._append(self._for_loader)),
            (DT_RELASZ, len(self._for_loader)),
            (DT_RELAENT, _RELOCATION.size),
            (0, 0),
        ]
        return b"".join(struct.pack("<QQ", *entry) for entry in entries)


def main(arguments: list[str]) -> None:
    (source,) = (Path(argument) for argument in arguments if argument.endswith(".so.o"))
    Path(arguments[arguments.index("-o") + 1]).write_bytes(Library(source.read_bytes()).link())


if __name__ == "__main__":
    main(sys.argv[1:])
