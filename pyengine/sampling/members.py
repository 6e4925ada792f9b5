"""The grammar of an object's members: required ones in their order, and optional ones anywhere.

Listing the orders would take a rule for each subset of the optional members. llguidance's
parametric rules carry a number instead. Its low bits count the required members that have been
written, and each higher bit marks an optional one.
"""

from pyengine.sampling.lark import Rules, either, repeated

_PARAMETER_BITS = 64


def members_rule(
    rules: Rules,
    separator: str,
    required: list[str],
    optional: list[str],
    unlisted: list[str],
    counts: tuple[int, int | None],
    unlisted_last: bool = False,
) -> str | None:
    """A rule's body, or None if the `counts` of members, the least and the most, cannot be met."""
    least = max(counts[0] - len(required), 0)
    most = None if counts[1] is None else counts[1] - len(required)
    if (most is not None and most < least) or (len(optional) < least and not unlisted):
        return None
    if most == 0 or not (optional or unlisted):
        return f" {separator} ".join(required) or '""'
    if not required and not optional:
        member = rules.rule(either(*unlisted))
        more = repeated(f"{separator} {member}", least - 1, None if most is None else most - 1)
        return f"({member} {more}){'' if least else '?'}"

    counter_bits = max(len(required).bit_length(), 1)
    counter = f"[0:{counter_bits}]"
    marked = optional[: _PARAMETER_BITS - counter_bits]
    unmarked = optional[len(marked) :]  # the finished value is checked for repeats
    marks = f"[{counter_bits}:{counter_bits + len(marked)}]"
    is_complete = f"eq({counter}, {len(required)})"
    may_invent = is_complete if unlisted_last else "true"
    has_room = "true"
    if not (unmarked or unlisted):  # else the marks do not count all the members
        has_room = f"bit_count_lt({marks}, {min(most or len(marked), len(marked))})"
        is_complete = f"and({is_complete}, bit_count_ge({marks}, {least}))"

    member = rules.parametric()
    rest = rules.parametric()
    options = [
        f"{body} {rest}::incr({counter}) %if eq({counter}, {index})"
        for index, body in enumerate(required)
    ]
    options += [
        f"{body} {rest}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
        for bit, body in enumerate(marked, counter_bits)
    ]
    options += [f"{body} {rest}::_" for body in unmarked]
    options += [f"{body} {rest}::_ %if {may_invent}" for body in unlisted]
    rules.rule(" | ".join(options), f"{member}::_")
    can_go_on = f"or(lt({counter}, {len(required)}), {has_room})"
    rules.rule(f'"" %if {is_complete} | {separator} {member}::_ %if {can_go_on}', f"{rest}::_")
    return f"{member}::0" if required or least else f'{member}::0 | ""'
