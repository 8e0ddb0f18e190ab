"""A device in plain Python, whose every token depends on every page slot that the real one would read.

It runs the real command stream, so a wrong table, copy, restore or rewind changes the output.
"""

import numpy as np

from jkv.cache.tables import TableUpdates
from jkv.runtime import commands as c
from jkv.runtime.state import count_bytes

TOKENS = 6  # few, so that n-grams and prefixes repeat
STOP = 5
POISON = 99  # a token that makes the model's state not finite


def slot_value(visible, token):
    return -1 if token == POISON or -1 in visible else hash((*visible, token)) % 2**61


def visible_positions(position, window, sinks):
    return [p for p in range(position) if not window or p < sinks or position - p < window]


def next_logprobs(value):
    """Best first."""
    rng = np.random.default_rng(abs(value))
    logprobs = np.log(rng.dirichlet([1] * STOP + [0.25])).astype(np.float32)
    return {int(token): float(logprobs[token]) for token in np.argsort(-logprobs)}


def oracle_values(tokens, window=None, sinks=0):
    values = []
    for position, token in enumerate(tokens):
        values.append(slot_value([values[p] for p in visible_positions(position, window, sinks)], token))
    return values


class SimulatedModel:
    def __init__(self, program, num_pages):
        self.layout, self.options = program.layout, program.setup.options
        self.page_words = count_bytes(program.page) // 8  # the disk tier checks a page's size
        self.drafting = program.setup.drafting
        self.pages = np.full((num_pages, self.layout.page_size), -1, np.int64)
        self.tables = np.zeros((self.layout.rows + 1, self.layout.columns), int)
        self.history = np.zeros((self.layout.rows + 1, self.layout.max_len), int)
        self.hidden, self.restored = [], 0
        self.pool = None  # the test sets it, to have writes checked

    def run(self, command, data):
        match command:
            case TableUpdates(row, column, page):
                self.tables[row, column] = page
            case c.StepBatch():
                return self.step(command)
            case c.Sample():
                return self.sample(command)
            case c.Score(hidden, tokens, _, count):
                chosen = [
                    next_logprobs(self.hidden[at])[t] for at, t in zip(hidden[:count], tokens, strict=False)
                ]
                return c.Logprobs(np.array(chosen), None, None)
            case c.CopyPages(source, target, count):
                for i in range(count):
                    self.pages[target[i]] = self.pages[source[i]]
            case c.ReadPages(pages):
                padded = np.resize(self.pages[pages].T, (self.page_words, len(pages))).T
                return np.stack([padded] * self.layout.layers, 1)
            case c.WritePages(pages, count):
                self.restored += (pages >= 0).any(1).sum()
                self.pages[pages[:count, 0]] = data[:count, 0].view(np.int64)[:, : self.layout.page_size]

    def step(self, batch):
        self.run(batch.updates, None)
        size, options, self.hidden = self.layout.page_size, self.options, []
        for row, start, end, length in zip(
            batch.row[: batch.count], batch.query_start, batch.query_start[1:], batch.kv_len, strict=False
        ):
            for token, position in zip(
                batch.tokens[start:end], range(length - end + start, length), strict=True
            ):
                token = self.history[row, position] if token == c.ON_DEVICE else token
                seen = np.array(visible_positions(position, options.window, options.sink_tokens), int)
                visible = self.pages[self.tables[row, seen // size], seen % size].tolist()
                page = self.tables[row, position // size]
                assert self.pool.refs[page] == 1, "wrote to a shared or free page"
                assert self.drafting or page not in self.pool.index.values(), "wrote to a published page"
                self.hidden.append(slot_value(visible, int(token)))
                self.pages[page, position % size] = self.hidden[-1]
        return c.Stepped(np.array(self.hidden) != -1, None)

    def sample(self, batch):
        seqs, depth = batch.drafts.shape
        outcome = np.zeros((seqs, 2), int)
        shape = seqs * (depth + 1), TOKENS
        logprobs = c.Logprobs(np.zeros(shape[0]), np.zeros(shape, int), np.zeros(shape))
        for s in range(batch.count):
            for accepted in range(depth + 1):
                value, at = self.hidden[batch.hidden[s] + accepted], s * (depth + 1) + accepted
                top = next_logprobs(value)
                token = list(top)[self.drafting and value % 4 == 0]  # a draft model is sometimes wrong
                logprobs.chosen[at], logprobs.top_ids[at], logprobs.top[at] = (
                    top[token],
                    list(top),
                    list(top.values()),
                )
                if accepted >= min(depth, batch.draft_count[s]) or batch.drafts[s, accepted] != token:
                    break
            outcome[s] = accepted, c.NOT_FINITE if value == -1 else token
            self.history[batch.row[s], batch.position[s] + accepted] = token
        return c.Sampled(outcome, logprobs)


class SimulatedDevice:
    compiles = 0

    def __init__(self, programs, checkpoints, num_pages):
        self.programs = programs
        self.models = [SimulatedModel(program, num_pages) for program in programs]

    def run(self, index, command, pages=None):
        return self.models[index].run(command, pages)

    def wait(self):
        pass

    close = wait
