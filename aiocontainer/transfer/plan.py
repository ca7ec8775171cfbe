"""Groups the spans that a format wants into requests: small ones merged, large ones split. No I/O."""

from collections.abc import Callable, Iterable, Iterator

from ..runtime.limits import KiB, MiB

#: Takes a position within a span and the bytes there, which are valid until it returns. It is called in
#: worker threads, in any order and concurrently. Positions are multiples of `WINDOW`.
type Deliver = Callable[[int, memoryview], None]
#: Where bytes go: into memory, or to what takes them by position.
type Target = memoryview | Deliver

WINDOW = MiB
_SMALLEST_DIRECT = 64 * KiB  # below this a copy costs less than a buffer of its own in the request
_GAP_ALWAYS_READ = KiB
_MOST_PIECES = 4096
_LONGEST_RUN = 32


class Span:
    """A range to read, and where its bytes go. Reading sets `crc`, and `before` to the `lead` bytes ahead."""

    __slots__ = ("before", "crc", "lead", "offset", "out", "size")

    def __init__(self, offset: int, size: int, out: Target, lead: int = 0) -> None:
        self.offset, self.size, self.out, self.lead = offset, size, out, lead
        self.crc, self.before = 0, b""


type Piece = tuple[Span, int, int]  # the span, a position in it, a length


class Segment:
    """A stretch of a request: one piece that goes straight to `out`, or several that go through scratch."""

    __slots__ = ("end", "offset", "out", "pieces")

    def __init__(self, offset: int, out: memoryview | None = None) -> None:
        self.offset, self.end, self.out = offset, offset + len(out or b""), out
        self.pieces: list[Piece] = []


class Request:
    """One contiguous range."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.segments: list[Segment] = []

    @property
    def end(self) -> int:
        return self.segments[-1].end

    @property
    def size(self) -> int:
        return self.end - self.offset

    @property
    def staged_size(self) -> int:
        return sum(segment.end - segment.offset for segment in self.segments if segment.out is None)


def plan(spans: Iterable[Span], block_size: int, most_staged: int, never_split: int = 0) -> Iterator[Request]:
    """Requests of about `block_size` bytes, at most `most_staged` of them in scratch. Neighbours are merged."""
    window = max(1, (min(block_size, most_staged) - _SMALLEST_DIRECT) // WINDOW) * WINDOW  # leaves room for a lead
    request, staged, count, end, staged_size = Request(0), None, 0, 0, 0
    for span in spans:
        size, position = span.size, 0
        direct = span.out if size >= _SMALLEST_DIRECT and type(span.out) is memoryview else None
        while True:
            first, length = span.offset + position, size - position
            start, room = first if position else first - span.lead, request.offset + block_size - first
            if direct is None:
                length = length if length < window else window
                fits = length <= room and staged_size + length <= most_staged
            else:
                fits = (length if size <= never_split else min(length, _SMALLEST_DIRECT)) <= room
            # A gap is read and dropped only while that adds little to the bytes moved.
            near = start >= end and (start - end <= _GAP_ALWAYS_READ or start - end <= min(length, room) >> 3)
            if not (count and fits and near and count < _MOST_PIECES):
                if count:
                    yield request
                request, staged, count, end, staged_size, room = Request(start), None, 0, start, 0, block_size
            if direct is None or first > end:
                if staged is None:
                    staged = Segment(end)
                    request.segments.append(staged)
                staged_length = length if direct is None else 0
                staged.pieces.append((span, position, staged_length))
                staged.end = first + staged_length
                staged_size += staged.end - end
            if direct is not None:
                length = length if size <= never_split else min(length, room)
                request.segments.append(segment := Segment(first, direct[position : position + length]))
                segment.pieces.append((span, position, length))
                staged = None
            end, count, position = first + length, count + 1, position + length
            if position == size:
                break
    if count:
        yield request


def in_runs(requests: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """Requests for one thread to do in a row: about `size` bytes, and few enough to be planned without a stall."""
    run, room, pieces = list[Request](), size, 0
    for request in requests:
        if run and request.size > room:
            yield run
            run, room, pieces = [], size, 0
        run.append(request)
        room, pieces = room - request.size, pieces + sum([len(segment.pieces) for segment in request.segments])
        if room < WINDOW or pieces >= _MOST_PIECES // 4 or len(run) == _LONGEST_RUN:
            yield run
            run, room, pieces = [], size, 0
    if run:
        yield run
