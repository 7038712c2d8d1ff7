"""Seeded whole programs around attention and losses, as source text, with what their caller does before backward."""

import functools
import random
import textwrap

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
SAVED_BY_POLICY = [aten.mm.default, aten.bmm.default, aten._scaled_dot_product_flash_attention_for_cpu.default]


def widen(tensor):
    """`tensor.float()`, except in the float64 reference."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


SCOPE = {"torch": torch, "F": F, "widen": widen, "checkpoint": checkpoint, "inf": torch.inf}
SCOPE["policy"] = functools.partial(create_selective_checkpoint_contexts, SAVED_BY_POLICY)
SCOPE["leaky_in_place"] = torch.nn.LeakyReLU(0.25, True)


class TrainingProgram:
    """`write_steps` appends statements. About half of all programs are plain, and the rest hold hazards.

    A hazard is a step that a rewrite may decline, but must not get wrong. Not every program is valid in eager.
    """

    def __init__(self, choose: random.Random):
        self.choose, self.pick = choose, choose.choice
        self.generator = torch.Generator().manual_seed(choose.getrandbits(32))
        self.dtype = self.pick([torch.bfloat16] * 4 + [torch.float16] + [torch.float32] * 2)
        self.autocast = self.pick([None, torch.bfloat16]) if self.dtype == torch.float32 else None
        self.args, self.steps, self.results = {}, [], []
        self.allows_hazards, self.is_plain = self.chance(0.6), True
        self.write_steps()
        self.source = self._source()
        scope = dict(SCOPE)
        exec(self.source, scope)
        self.function = scope["program"]
        self.without_checkpoint = scope.get("part", self.function)
        floats = [name for name, each in self.args.items() if each.is_floating_point() and "mask" not in name]
        for name in floats if self.chance(0.6) else choose.sample(floats, choose.randint(1, len(floats))):
            self.args[name].requires_grad_()
        self.written_arguments = [index for index in range(len(self.args)) if self.chance(0.15)]
        self.written_results = [index for index in range(len(self.results)) if self.chance(0.2)]
        self.roots = [0, *(index for index in range(1, len(self.results)) if self.chance(0.5))]
        self.dynamic = self.chance(0.1)

    def __str__(self):
        arguments = "".join(
            f"\n  {name}: {each.dtype} {list(each.shape)}{', trained' if each.requires_grad else ''}"
            + (", written before backward" if index in self.written_arguments else "")
            for index, (name, each) in enumerate(self.args.items())
        )
        results = f"results {self.written_results} are written before backward, and {self.roots} differentiated"
        return f"{self.source}{arguments}\nautocast {self.autocast}, dynamic {self.dynamic}; {results}"

    def chance(self, probability):
        return self.choose.random() < probability

    def hazard(self, probability):
        happens = self.allows_hazards and self.chance(probability)
        self.is_plain &= not happens
        return happens

    def add(self, *alternatives):
        self.steps.append(self.pick(alternatives))

    def normal(self, name, *shape, scale=1.0):
        self.args[name] = (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)

    def _source(self):
        steps, names = self.steps, ", ".join(self.args)
        modes = ["torch.no_grad()", "torch.enable_grad()", "torch.autocast(device, enabled=False)"]
        for mode in (*modes, "torch.autocast(device, torch.bfloat16)"):
            if self.hazard(0.1):
                start = self.choose.randrange(len(steps))
                end = start + self.choose.randint(1, 3)
                steps[start:end] = [f"with {mode}:\n" + _indented(steps[start:end])]
        body = _indented(
            [f"device = {next(iter(self.args))}.device.type", *steps, f"return {', '.join(self.results)},"]
        )
        if not self.hazard(0.25):
            return f"def program({names}):\n{body}\n"
        settings = self.pick(["", "", ", context_fn=policy"])
        call = f"checkpoint(part, {names}, use_reentrant=False{settings})"
        return f"def part({names}):\n{body}\ndef program({names}):\n    return {call}\n"


def _indented(steps):
    return textwrap.indent("\n".join(steps), "    ")


class AttentionProgram(TrainingProgram):
    operator = "_fused_attention"

    def write_steps(self):
        self.queries, self.keys = self.pick([(24, 24), (24, 24), (16, 40)])
        self.groups, is_called = self.pick([1, 1, 2]), self.chance(0.5)
        self.operand("q", 2 * self.groups, self.queries)
        repeats = self.groups > 1 and not (is_called and self.chance(0.4))
        for name in "kv":
            self.operand(name, 2, self.keys)
        if repeats:
            form = self.pick(["{0}.repeat_interleave(2, 1)", "{0}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)"])
            self.steps += [f"{name} = {form.format(name)}" for name in "kv"]
        mask = self.mask()
        self.results = ["out"]
        if is_called:
            options = [mask and "attn_mask=mask", not mask and self.chance(0.6) and "is_causal=True"]
            options += [self.chance(0.3) and "scale=0.3", self.groups > 1 and not repeats and "enable_gqa=True"]
            self.add(f"out = F.scaled_dot_product_attention({', '.join(filter(None, ['q, k, v', *options]))})")
        else:
            self.written_out(mask)
        self.maybe_write_operands(mask)
        self.add(
            "out = out * 1", "out = out.transpose(1, 2).flatten(2)", "out = out.transpose(1, 2).contiguous()", "pass"
        )
        if self.hazard(0.15):
            self.add("out.mul_(2)", "out += 1", "out[:, :1] = 0")

    def operand(self, name, heads, length):
        if self.chance(0.5):
            self.normal(f"given_{name}", 2, heads, length, 16)
            self.add(f"{name} = given_{name}", f"{name} = given_{name} * 1")
        else:
            self.normal(f"given_{name}", 2, length, heads, 16)
            self.add(f"{name} = given_{name}.transpose(1, 2)", f"{name} = given_{name}.tanh().transpose(1, 2)")

    def mask(self):
        """Returns "boolean", "additive" or None. Every query sees the first key."""
        kind = self.pick([None, None, "padding", "dense", "computed", "both"])
        behind = f"torch.arange({self.queries}, device=device)[:, None] - torch.arange({self.keys}, device=device)"
        ones = f"torch.ones({self.queries}, {self.keys}, dtype=torch.bool, device=device)"
        if kind is None:
            return None
        if kind == "computed":
            self.add(f"mask = {ones}.tril()", f"mask = {behind} >= 0", f"mask = {ones}", f"mask = {ones}.tril(5)")
        else:
            shown = self.integers(3, 2, *(1, self.queries) * (kind == "dense"), self.keys) > 0
            shown[..., 0] = True
            if kind == "dense" and self.chance(0.4):
                self.args["given_mask"] = torch.where(shown, 0, -torch.inf).to(self.dtype)
                self.add("mask = given_mask")
                return "additive"
            self.args["given_mask"] = shown
            self.add("mask = given_mask" + "[:, None, None, :]" * (kind != "dense"))
            if kind == "both":
                self.add(f"mask = mask & ({behind} >= 0)")
        if self.chance(0.7):
            return "boolean"
        self.add(*(f"mask = torch.where(mask, 0.0, {hidden}).to(q.dtype)" for hidden in ("-inf", "-1e4")))
        return "additive"

    def written_out(self, mask):
        self.add("scores = q @ k.mT", "scores = torch.matmul(q, k.transpose(-2, -1))")
        # Floats, since Inductor's own attention pattern fails on a whole number.
        self.add("scores = scores / 4.0", "scores = scores * 0.25", "scores.mul_(0.25)", "scores /= 4.0")
        if self.chance(0.2):
            self.add("scores = (scores / 2).tanh() * 2")
        if self.hazard(0.15):
            self.normal("position_bias", 1, 2 * self.groups, self.queries, self.keys)
            self.add("scores = scores + position_bias", "scores += position_bias")
        if self.hazard(0.3):
            self.add(
                "with torch.no_grad():\n    scores.clamp_(-1, 1)",
                "with torch.no_grad():\n    scores.mul_(2)",
                "scores.detach().mul_(2)",
                "scores[..., [1, 5]] = -1e4",
                "scores[:, :1].mul_(2)",
                "scores = scores + torch.tensor([0.5], device=device).to(scores.dtype)",
                "scores = scores - scores.amax(-1, keepdim=True).detach()",
            )
        if mask == "boolean":
            self.add(
                "scores = scores.masked_fill(~mask, -inf)",
                "scores.masked_fill_(mask == 0, -1e4)",
                "scores = torch.where(mask, scores, -inf)",
            )
        elif mask:
            self.add("scores = scores + mask", "scores += mask")
        self.maybe_write_operands(mask)
        self.add("weights = scores.softmax(-1)", "weights = F.softmax(widen(scores), dim=-1).to(v.dtype)")
        if self.hazard(0.1):
            self.add("weights = weights * 1\nweights[..., 2] = 0", "weights = weights.detach()")
        self.add("out = weights @ v")
        if self.hazard(0.1):
            self.results.append("weights")

    def maybe_write_operands(self, mask):
        if self.hazard(0.15):
            self.add(*[f"{name}.detach().mul_(2)" for name in "qkv"], *["mask[..., 1:3] = 0"] * 3 * bool(mask))


class LossProgram(TrainingProgram):
    operator = "_token_losses"
    CLASSES = 72

    def write_steps(self):
        length = self.pick([6, 40])  # fewer tokens than the width, and more
        self.normal("x", 2, length, 32)
        self.normal("weight", self.CLASSES, 32, scale=0.3)
        labels = self.integers(self.CLASSES, 2, length)
        self.args["given_labels"] = labels.index_fill(1, torch.tensor([2, 3]), -100)
        self.add("hidden = x", "hidden = x * 2", "hidden = x.tanh() + 1")
        self.add("labels = given_labels", "labels = given_labels.clone()")
        self.results = ["loss"]
        if self.chance(0.15):
            pairs = "zip(hidden.chunk(2), labels.chunk(2))"
            part = "F.cross_entropy(widen(F.linear(rows, weight)).flatten(0, 1), own.flatten(), reduction='sum')"
            self.add(f"loss = sum({part} for rows, own in {pairs})")
        else:
            self.head()
            self.maybe_write_operands()
            self.loss()
        self.maybe_write_operands()
        if self.chance(0.3):
            self.add("loss = loss / 4", "loss = loss * 1\nloss /= 4", "loss = loss + hidden.mean()")
        if self.hazard(0.1):
            self.add("loss = loss + leaky_in_place(hidden).mean()", "loss = loss + widen(logits).logsumexp(-1).mean()")
        if self.chance(0.15):
            self.results.append("hidden")

    def head(self):
        if self.chance(0.6):
            self.add("logits = F.linear(hidden, weight)", "logits = hidden @ weight.T")
        else:
            self.normal("bias", 1 if self.hazard(0.15) else self.CLASSES)
            self.add("logits = F.linear(hidden, weight, bias)", "logits = F.linear(hidden, weight, bias=bias)")
            if self.hazard(0.3):
                self.steps[-1] = self.pick(
                    ["logits = hidden @ weight.T + bias", "logits = widen(hidden @ weight.T) + bias"]
                )
        if self.chance(0.3):
            self.add(
                "logits.div_(2)",
                "logits = logits / 0.7",
                "logits = 8 * torch.sigmoid(logits / 4)",
                "logits = logits.clamp(-2, 2)",
                "logits = logits * (labels[..., None] % 3 + 1)",
                f"logits = logits.masked_fill(torch.arange({self.CLASSES}, device=device) % 9 == 4, -8)",
                "logits = logits + F.linear(hidden[..., :8], weight[:, 8:16]) * 0.5",
            )
        if self.hazard(0.2):
            self.add(
                "logits[..., 5] = -30",
                "with torch.no_grad():\n    logits.clamp_(-2, 2)",
                "logits.detach().mul_(2)",
                "logits = logits + logits.detach()",
                "logits = logits * hidden[..., :1].sigmoid()",
            )
        if self.chance(0.45):
            self.results.append("logits")
            self.is_plain = False

    def loss(self):
        self.add("scores = widen(logits)", "scores = widen(logits)", "scores = logits")
        if self.chance(0.2):
            self.add("scores = 5 * torch.tanh(scores / 5)")
        if self.chance(0.25):
            self.add("scores, labels = scores[:, :-1], labels[:, 1:]")
        classes = self.pick([self.CLASSES] * 4 + [60])
        if classes < self.CLASSES:
            self.add(f"scores, labels = scores[..., :{classes}], labels.clamp(max={classes - 1})")
        if self.chance(0.55):
            self.loss_of_statistics(classes)
            return
        reduction = f"reduction={self.pick(['mean', 'mean', 'sum', 'none'])!r}"
        rows = f"scores.reshape(-1, {classes})"
        self.add(
            f"loss = F.cross_entropy({rows}, labels.reshape(-1), {reduction})",
            f"loss = F.cross_entropy(scores.flatten(0, 1), labels.flatten(), {reduction}, label_smoothing=0.1)",
            f"loss = F.cross_entropy({rows}, labels.flatten(), scores.new_ones({classes}).cumsum(0), {reduction})",
            f"loss = F.cross_entropy(scores.transpose(1, 2), labels, {reduction})",
            f"loss = F.nll_loss(F.log_softmax({rows}, -1), labels.reshape(-1), {reduction})",
            "loss = scores.log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])",
        )

    def loss_of_statistics(self, classes):
        """Some terms for each token, what is done to them token by token, and how they become the loss."""
        self.add("tokens, counts = labels.clamp_min(0)[..., None], labels >= 0")
        self.add(
            "each = scores.log_softmax(-1).gather(-1, tokens).squeeze(-1)",
            "each = scores.gather(-1, tokens)[..., 0] - scores.logsumexp(-1)",
            "each = torch.stack([own.log_softmax(-1).gather(-1, at)[:, 0] for own, at in zip(scores, tokens)])",
            "each = -F.cross_entropy(scores.transpose(1, 2), labels, reduction='none')",
            "each = (scores - scores.logsumexp(-1, keepdim=True)).gather(2, tokens).view(labels.shape)",
        )
        other = self.pick([None, "z", "entropy", "teacher", "top"])
        if other == "teacher":
            self.normal("teacher_weight", classes, 32, scale=0.3)
            teacher = "teacher = widen(F.linear(x[:, : labels.shape[1]], teacher_weight)).log_softmax(-1)"
            place = 2 if self.chance(0.7) else len(self.steps)
            self.is_plain &= place == 2
            teacher = teacher.replace("labels.shape[1]", "-1" if any(":-1]" in each for each in self.steps) else "None")
            self.steps.insert(place, self.pick([teacher, f"with torch.no_grad():\n    {teacher}"]))
        terms = {
            "z": "scores.logsumexp(-1).square()",
            "entropy": "-(scores.softmax(-1) * scores.log_softmax(-1)).sum(-1)",
            "teacher": "F.kl_div(widen(scores).log_softmax(-1), teacher, reduction='none', log_target=True).sum(-1)",
            "top": "scores.mean(-1)",
        }
        if other:
            self.add(*[f"other = {terms[other]}"] * 3, f"with torch.no_grad():\n    other = {terms[other]}")
        self.maybe_write_operands()
        self.add(
            "pass",
            "each = (each - each.detach()).exp() * (tokens[..., 0] % 3 - 1)",
            "each = each.exp().clamp(0.01, 0.5)",
        )
        if self.hazard(0.3):
            self.add(
                "each = each * 1\neach *= counts",
                "each = each * 1\neach[:, 0] = 0",
                "each = each * 1\neach.detach().mul_(2)",
                "each = each * 1\nwith torch.no_grad():\n    each.mul_(2)",
                "each = each * (each.detach() > each.detach().mean())",
                "each = each - each.mean(-1, keepdim=True) * 0.5",
                "each = each * hidden[:, :1, 0]",
                "counts[:, 1] = False",
            )
        if other and self.chance(0.5):
            self.add("each = each + 0.1 * other")
        self.add(
            "loss = each.mean()",
            "loss = (each * counts).sum() / counts.sum()",
            "loss = (torch.where(counts, each, 0).sum(-1) / counts.sum(-1)).mean()",
            "loss = (1 - each[:, 1:].sum(0)).masked_fill(~counts[0, 1:], 0).sum()",
            "loss = F.logsigmoid((each * counts).mean(-1)).sum()",
            "loss = each.mean() * each[0].mean()",
            "loss = each",
        )
        if other:
            self.add("loss = loss - 0.1 * other.mean()", "loss = loss + other[0, 0]", "other = other.detach().mean()")
        self.results += [name for name in ("each", "other" * bool(other)) if name and self.chance(0.25)]

    def maybe_write_operands(self):
        if self.hazard(0.15):
            self.add("hidden.detach().mul_(2)", "weight.detach().mul_(2)", "labels[:, :1] = 3", "hidden.add_(1)")
