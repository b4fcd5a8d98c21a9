"""What becomes of one chunk of rows. This is all that a worker does."""

from dataclasses import dataclass, field, replace

from burnish import unread
from burnish.chat import Chat
from burnish.data.duplicates import Hashes, hash_rows
from burnish.data.faults import Fault
from burnish.data.file_layouts import FileSchemas
from burnish.data.formats import Encoded, Format
from burnish.data.layouts import RowSchema
from burnish.data.report import DroppedRowError, Finding
from burnish.data.rows import Chunk
from burnish.data.store import Block
from burnish.errors import InputError, UserCodeError
from burnish.sequence import Sequence


@dataclass
class EncodedChunk:
    num_rows: int
    progress: float | None
    findings: list[tuple[Finding, str]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)
    with_media: list[int] = field(default_factory=list)  # the rows, kept or not, that have images or videos
    plain_row: str | None = None  # the first row of a file, if it is text that bypasses the chat template
    left_out: dict[str, None] = field(init=False)
    block: Block = field(init=False)
    hashes: Hashes = field(init=False)  # of each row that is kept
    worth: float = field(init=False)  # the places in a batch that the kept rows fill

    @property
    def num_kept(self) -> int:
        return len(self.hashes)


def encode_chunk(chunk: Chunk, *, chat: Chat, format: Format, layouts: FileSchemas) -> EncodedChunk:
    done, layout = EncodedChunk(len(chunk), chunk.progress), layouts.of_chunk(chunk)
    row_numbers, sequences, refused = list[int](), list[Sequence](), layouts.refused_rows(chunk)
    with unread.collecting() as done.left_out:
        for number, record in enumerate(chunk.records, chunk.start):
            num_opened = layout.finder.num_opened
            try:
                if number in refused:
                    raise refused[number]
                encoded = format.encode(chunk.parse(record), layout, chat)
            except DroppedRowError as dropped:
                encoded = Encoded((), (dropped.finding,))
            except UserCodeError:  # more likely a bug than a bad row, and its traceback is wanted
                with chunk.blame(number):
                    raise
            except InputError as error:
                done.faults.append(Fault.of(chunk.label(number), error))
                continue
            if layout.finder.num_opened > num_opened:
                done.with_media.append(number)
            for sequence in encoded.sequences:
                sequences.append(replace(sequence, media=()) if sequence.media else sequence)
                row_numbers.append(number)
            for finding in encoded.findings:
                done.findings.append((finding, chunk.label(number)))
            if encoded.columns:
                done.columns |= dict.fromkeys(encoded.columns)
        if chunk.start == chunk.num_before and sequences and chat.has_template and not done.with_media:
            texts = _plain_texts(chunk, row_numbers[0], sequences[0], chat, format, layout)
            if texts and not any(map(chat.is_rendered, texts)):
                done.plain_row = chunk.label(row_numbers[0])
    done.block = Block.pack(row_numbers, sequences, format.numbers)
    done.hashes = hash_rows(done.block.values, done.block.table, set(done.with_media))
    done.worth = format.rows_worth(done.num_kept, done.block.table["length"])
    return done


def _plain_texts(
    chunk: Chunk, number: int, sequence: Sequence, chat: Chat, format: Format, layout: RowSchema
) -> list[str]:
    """What a row has in place of messages. The user's code is called once for a row, so its text is decoded."""
    if format.runs_user_code:
        return [chat.decode(sequence.tokens[:-1], verbatim=True)]
    values = layout.read(chunk.parse(chunk.records[number - chunk.start]))
    return [text for name in ("text", "prompt", "chosen") if isinstance(text := values.get(name), str)]
