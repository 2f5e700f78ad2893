"""Seeded summaries of every awkward kind: wide, deep, full of stacks, notes and long names."""

import random
from math import prod

from made_up import stats_of

from vmapinfo._summary.layer import Layer, Note, Stack, Weight, join_path
from vmapinfo._summary.report import Memory, Moment, OptimizerState
from vmapinfo._summary.summary import Summary

WORDS = [
    "module",
    "encoder",
    "x",
    "_private",
    "注意力機構" * 5,
    "very_long_name" * 12,
    "a\nb",
    "🙂" * 9,
]
TYPES = ["Sequential", "ModuleList", "Block", "Linear", "全結合層" * 9, "LongType" * 15]
CONFIGS = ["", "in_features=3, out_features=4, bias=True", "注=" * 70, ", ".join(["a=1"] * 99)]


class RandomModel:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.layers_left = chance.choice([3, 12, 60, 400])
        self.fan_out = chance.choice([[1, 1, 1, 2], [0, 1, 2, 3], [0, 0, 5, 9], [0, 0, 0, 300]])
        self.stack_rate = chance.choice([0, 0.03, 0.5])
        self.scale = chance.choice([1, 10**3, 10**9])
        self.traced, self.stats = chance.random() < 0.8, chance.random() < 0.4
        self.step = self.traced and chance.random() < 0.4
        self.paths = []

    def summary(self):
        chance = self.random
        root = self.layer("", "", (), 0)
        codes = [f"code-{n}" * chance.choice([1, 9]) for n in range(chance.choice([1, 3, 30]))]
        notes = [
            Note(chance.choice([*codes, "tied", "unused-template"]), path, self.words(" ", 30))
            for path in chance.choices(self.paths, k=chance.choice([0, 2, 200]))
        ]
        names = ("weights", "inputs", "saved", "gradients", "optimizer", "temporary")
        parts = tuple((name, 123_456 * self.scale) for name in names)
        when = Moment("optimizer step", chance.choice(self.paths), 6 * 123_456 * self.scale)
        memory = Memory(when.nbytes, 1, 1, at_peak=parts, when=when, exact=False)
        state = OptimizerState("+".join(["Adam"] * chance.choice([1, 40])), 5, 20)
        return Summary(root, tuple(notes), None, state, memory if self.traced else None)

    def words(self, joint, most):
        return joint.join(self.random.choices(WORDS, k=self.random.randint(1, most)))

    def layer(self, name, path, stacks, level):
        chance = self.random
        self.layers_left -= 1
        self.paths.append(path)
        if name != "*" and len(stacks) < 2 and chance.random() < self.stack_rate:
            stack = Stack(chance.randint(2, 9), chance.choice(["agents", "critics"]))
            members = self.layer("*", join_path(path, "*"), (*stacks, stack), level + 1)
            return Layer(
                name, path, "ModuleList", children=(members,), stack=stack, stacks=stacks,
                **self.work(0),
            )  # fmt: skip
        children, stem = [], chance.choice(["", "", *WORDS])
        for at in range(chance.choice(self.fan_out) if level else max(self.fan_out)):
            if self.layers_left > 0 and level < 45:
                child = stem if stem and not at else f"{stem}{at}"
                children.append(self.layer(child, join_path(path, child), stacks, level + 1))
        keys = [self.words(".", 2) for _ in range(chance.choice([0, 0, 0, 2, 30]))]
        shapes = [(self.scale,) * chance.randint(0, 6) for _ in range(chance.randint(1, 3))]
        return Layer(
            name, path, chance.choice(TYPES), chance.choice(CONFIGS), stacks=stacks,
            weights=(self.weight(stacks),) if chance.random() < (0.1 if children else 0.7) else (),
            children=tuple(children), tags=chance.choice([(), (), (), ("unregistered",)]),
            in_keys=tuple(keys[::2]), out_keys=tuple(keys[1::2]),
            output_shapes=tuple(shapes) if self.traced else (), calls=chance.choice([1, 1, 2]),
            order=chance.randrange(1000), **self.work(chance.choice([0, 0, 0, 1, 7])),
        )  # fmt: skip

    def weight(self, stacks):
        chance = self.random
        size, copies = chance.randint(1, 3) * self.scale, prod(stack.size for stack in stacks)
        norms = [chance.choice([1.0, 1.0, 1.23e-7, 4.56e11]) for _ in range(copies)]
        batched = Stack(4, "experts", active=1) if chance.random() < self.stack_rate / 4 else None
        return Weight(
            "weight", (4, size), "float32", chance.random() < 0.9, count=4 * size * copies,
            nbytes=16 * size * copies, stored=tuple(stack.size for stack in stacks),
            stats=stats_of(norms) if self.stats else None, batched=batched,
        )  # fmt: skip

    def work(self, amount):
        amount *= self.scale
        step = {"own_backward_macs": 2 * amount, "own_saved_bytes": amount} if self.step else {}
        return {"own_macs": amount if self.traced else None, **step}
