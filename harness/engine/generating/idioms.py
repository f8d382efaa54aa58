"""What people write between operators, and torch's samples do not: slices, assignments, casts and
plain Python.

Each entry gives the name by which `--ops` selects it, and one or more ways of writing it.
"""

from ...core.programs import Role, StatementTemplate

VIEWS = {
    "transpose": ["{0}.t()", "{0}.transpose(0, -1)", "{0}.mT"],
    "slice": [
        "{0}[1:]",
        "{0}[:-1]",
        "{0}[::2]",
        "{0}[..., 1:]",
        "{0}[..., ::3]",
        "{0}[{0}.shape[0] // 2 :]",
    ],
    "select": ["{0}[0]", "{0}[-1]", "{0}[:, 1]"],
    "view": ["{0}.view(-1)", "{0}.view(2, -1)", "{0}.view(-1, 2)"],
    "reshape": ["{0}.flatten()", "{0}.reshape(-1, 3)"],
    "unsqueeze": ["{0}[None]", "{0}.unsqueeze(-1)"],
    "expand": ["{0}.expand(2, *{0}.shape)", "{0}[:1].expand_as({0})"],
    "diagonal": ["{0}.diagonal()", "{0}.diagonal(1)"],
    "unfold": ["{0}.unfold(0, 2, 2)", "{0}.unfold(-1, 2, 3)", "{0}.unfold(-1, 3, 1)"],
    "split": ["{0}.chunk(2)[1]", "{0}.split(2, -1)[1]"],
    "unbind": ["{0}.unbind()[1]"],
    "detach": ["{0}.detach()"],
}
VALUES = {
    "add": ["{0} + {1}", "{0} + 1", "{0} + 0"],
    "sub": ["{0} - {1}", "2 - {0}"],
    "mul": ["{0} * {1}", "{0} * 1", "{0} * 0.5", "{0} * {0}.shape[-1]"],
    "div": ["{0} / 4", "{0} // 2", "{0} // -3"],
    "remainder": ["{0} % 3", "{0} % -2"],
    "pow": ["{0} ** 2"],
    "neg": ["-{0}"],
    "invert": ["~{0}"],
    "shift": ["{0} << 2", "{0} >> 1"],
    "compare": ["{0} > {1}", "{0} == 1", "{0} < 1.5"],
    "where": ["torch.where({0} > 0, {0}, {1})", "torch.where({0} > 1, 0, {0})"],
    "clone": ["{0}.clone()", "{0}.contiguous()"],
    "to": [
        "{0}.float()",
        "{0}.long()",
        "{0}.bool()",
        *(f"{{0}}.to(torch.{name})" for name in ("int32", "int8", "uint8", "bfloat16")),
    ],
    "sum": ["{0}.sum(0)", "{0}.sum(-1, keepdim=True)", "{0}.sum()"],
    "mean": ["{0}.mean(-1)"],
    "amax": ["{0}.amax(-1)", "{0}.max()"],
    "amin": ["{0}.amin(0)", "{0}.min()"],
    "argmax": ["{0}.argmax(-1)", "{0}.argmin()"],
    "any": ["{0}.any(0)", "{0}.all(-1)"],
    "cumsum": ["{0}.cumsum(0)"],
    "flip": ["{0}.flip(0)", "{0}.flip(-1)"],
    "roll": ["{0}.roll(1, 0)"],
    "cat": ["torch.cat([{0}, {1}])", "torch.cat([{0}, {1}], -1)", "torch.stack([{0}, {1}], -1)"],
    "pad": [
        "torch.nn.functional.pad({0}, (1, 2))",
        "torch.nn.functional.pad({0}, (-1, 1), value=2)",
    ],
    "index": ["{0}[[1, 0, -1]]", "{0}[..., [0, 0, 2]]"],
    "arange": ["{0} + torch.arange({0}.shape[-1], dtype={0}.dtype, device={0}.device)"],
    "full_like": [
        "torch.zeros_like({0})",
        "torch.full_like({0}, 3)",
        "{0}.new_ones({0}.shape[-1])",
    ],
    "python": [
        "sum({0}.unbind())",
        "torch.stack([row * i for i, row in enumerate({0})])",
        "{0} + 1 if {0}.shape[0] > 4 else {0} * 2",
        "{0} * min({0}.shape)",
    ],
}
WRITES = {
    "add": ["{0}.add_(1)", "{0} += {1}", "{0}.add_({1}.clone())"],
    "mul": ["{0} *= 2"],
    "fill": ["{0}.zero_()", "{0}.fill_(1)", "{0}[0] = 3", "{0}[..., ::2] = 1"],
    "copy": [
        "{0}.copy_({1})",
        "{0}.copy_({1}.clone())",
        "{0}[1:] = {1}[:-1].clone()",
        "{0}[0] = {1}[-1]",
    ],
    "clamp": ["{0}.clamp_(max=2)"],
    "masked_fill": ["{0}.masked_fill_({1} > 1, 0)"],
    "index_put": ["{0}[[1, 0]] = {1}[:2].clone()", "{0}[[0, 2]] += 1", "{0}[..., [2, 0]] = 1"],
    "out": ["torch.add({1}, 1, out={0})", "torch.cumsum({1}, 0, out={0})"],
    "python": [
        "for i in range(1, 3):\n    {0}[i] += {0}[i - 1]",
        "for part in {0}.chunk(2):\n    part.mul_(2)",
    ],
}
BY_ROLE: dict[Role, dict[str, list[str]]] = {"view": VIEWS, "value": VALUES, "write": WRITES}
IDIOMS = [
    StatementTemplate(operator, role, text)
    for role, table in BY_ROLE.items()
    for operator, texts in table.items()
    for text in texts
]
