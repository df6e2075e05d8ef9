"""Symbolic integers for sizes and strides, like PyTorch's SymInt: they record their arithmetic and their guards.

A launcher is traced once, on one call's sizes. Its arithmetic becomes lines of Python, and each comparison becomes a
guard. Any later call that satisfies the guards reuses the plan with its own sizes.

- `if size > 16` makes the plan valid for all sizes with the same outcome.
- `int(size)`, or passing `size` to a `tl.constexpr` parameter, makes the plan valid for that value only.
- `call_symbolic(min, a, b)` is evaluated again for each call's sizes, and adds no guard.
- `UnspecializedInt(size)` keeps Triton from specializing a kernel on 1 and on multiples of 16.
"""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

type _Operand = int | SymbolicInt
type _ArithmeticMethod = Callable[[_Operand, _Operand], _Operand]


class ShapeEnv:
    """The assignments and guards of one trace, as lines of Python in the order in which the launcher made them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.functions: dict[str, Callable[..., int]] = {}  # Those that `lines` call, by name.
        self.constant_names: set[str] = set()  # Variables that a guard has fixed to one value.
        self.lower_bounds: dict[str, float] = {}  # Inclusive. They make most guards redundant.
        self._names_by_expression: dict[str, str] = {}

    def add_variable(self, expression: str, value: int) -> "SymbolicInt":
        """Return a symbolic int for `expression`, whose value in the traced call is `value`."""
        name = self._names_by_expression.get(expression)
        if name is None:
            name = self._names_by_expression[expression] = f"size_{len(self._names_by_expression)}"
            self.lines.append(f"{name} = {expression}")
        return SymbolicInt(value, name, self)

    def add_guard(self, condition: str, outcome: bool) -> None:
        """Restrict the plan to calls in which `condition` evaluates to `outcome`."""
        line = f"if {'not ' if outcome else ''}{condition}: return None"
        if line not in self.lines:
            self.lines.append(line)


def _find_shape_env(*operands: object) -> ShapeEnv | None:
    """Return the shape environment of the first operand that is still symbolic, or None if all are constants."""
    for x in operands:
        if isinstance(x, SymbolicInt) and x.shape_env is not None and x.name not in x.shape_env.constant_names:
            return x.shape_env
    return None


def get_hint(x: _Operand) -> int:
    """Return the value of `x` in the traced call, without adding a guard."""
    return x.value if isinstance(x, SymbolicInt) else x


def format_expression(x: _Operand | None) -> str:
    """Return the Python source for `x`: its variable name if it is symbolic, and otherwise a literal."""
    if not isinstance(x, SymbolicInt):
        return repr(x)
    return x.name if _find_shape_env(x) else repr(x.value)


def _get_lower_bound(x: _Operand) -> float:
    shape_env = _find_shape_env(x)
    return shape_env.lower_bounds.get(format_expression(x), -math.inf) if shape_env else get_hint(x)


def _make_arithmetic_methods(symbol: str, function: Callable[..., int]) -> tuple[_ArithmeticMethod, _ArithmeticMethod]:
    """Return the method for the binary operator `symbol`, and its reflected method."""

    def apply(left: _Operand, right: _Operand) -> _Operand:
        value, shape_env = function(get_hint(left), get_hint(right)), _find_shape_env(left, right)
        if shape_env is None:
            return value
        left_source, right_source = format_expression(left), format_expression(right)
        if symbol == "*" and "1" in (left_source, right_source):
            return SymbolicInt(value, right_source if left_source == "1" else left_source, shape_env)
        result = shape_env.add_variable(f"{left_source} {symbol} {right_source}", value)
        operand_bounds = _get_lower_bound(left), _get_lower_bound(right)
        if symbol in ("+", "*", "//") and min(operand_bounds) >= 0:
            has_symbolic_divisor = symbol == "//" and _find_shape_env(right)
            shape_env.lower_bounds.setdefault(result.name, 0 if has_symbolic_divisor else function(*operand_bounds))
        return result

    return apply, lambda right, left: apply(left, right)


def _make_comparison_method(symbol: str, function: Callable[[int, int], bool]) -> Callable[..., bool]:
    """Return the method for the comparison `symbol`, which adds a guard unless a lower bound implies the outcome."""

    def compare(left: "SymbolicInt", right: object) -> bool:
        if not isinstance(right, (int, SymbolicInt)):
            return NotImplemented
        outcome, shape_env = function(left.value, get_hint(right)), _find_shape_env(left, right)
        if shape_env is None:
            return outcome
        if _find_shape_env(right):
            shape_env.add_guard(f"{format_expression(left)} {symbol} {format_expression(right)}", outcome)
            return outcome

        constant, lower_bound = get_hint(right), _get_lower_bound(left)
        is_implied = lower_bound > constant or (lower_bound == constant and symbol in ("<", ">="))
        if not is_implied:
            shape_env.add_guard(f"{left.name} {symbol} {constant}", outcome)

        # Record what the outcome shows about `left`.
        if symbol == "==" and outcome:
            shape_env.constant_names.add(left.name)
        elif symbol in ("<", ">=") and left.value >= constant:
            shape_env.lower_bounds[left.name] = max(lower_bound, constant)
        elif left.value > constant and (symbol in (">", "<=") or lower_bound == constant):
            shape_env.lower_bounds[left.name] = max(lower_bound, constant + 1)
        return outcome

    return compare


class SymbolicInt:
    """A size or stride during a trace. It does not subclass int, so that nothing can read its value without a guard."""

    def __init__(self, value: int, name: str = "", shape_env: ShapeEnv | None = None) -> None:
        self.value, self.name, self.shape_env = value, name, shape_env

    __add__, __radd__ = _make_arithmetic_methods("+", operator.add)
    __sub__, __rsub__ = _make_arithmetic_methods("-", operator.sub)
    __mul__, __rmul__ = _make_arithmetic_methods("*", operator.mul)
    __floordiv__, __rfloordiv__ = _make_arithmetic_methods("//", operator.floordiv)
    __mod__, __rmod__ = _make_arithmetic_methods("%", operator.mod)
    __and__, __rand__ = _make_arithmetic_methods("&", operator.and_)
    __eq__ = _make_comparison_method("==", operator.eq)
    __lt__ = _make_comparison_method("<", operator.lt)
    __le__ = _make_comparison_method("<=", operator.le)
    __gt__ = _make_comparison_method(">", operator.gt)
    __ge__ = _make_comparison_method(">=", operator.ge)

    def __bool__(self) -> bool:
        return not self == 0

    def __index__(self) -> int:
        """Return the value. The comparison is always true, and adds the guard that restricts the plan to this value."""
        return self.value if self == self.value else 0

    def __hash__(self) -> int:
        return hash(int(self))


# Launchers are annotated with `int`, whether their sizes are symbolic or not.
if TYPE_CHECKING:

    class UnspecializedInt(int): ...
else:

    class UnspecializedInt(SymbolicInt):
        """A kernel argument that Triton does not specialize on, so that a new length never causes a recompilation."""

        def __init__(self, size: int | SymbolicInt) -> None:
            if isinstance(size, SymbolicInt):
                super().__init__(size.value, size.name, size.shape_env)
            else:
                super().__init__(size)


def call_symbolic(function: Callable[..., int], *arguments: int) -> Any:
    """Return `function(*arguments)`, evaluated again for each call's sizes, so that its branches add no guards."""
    value, shape_env = function(*map(get_hint, arguments)), _find_shape_env(*arguments)
    if shape_env is None:
        return value
    shape_env.functions[function.__name__] = function
    argument_source = ", ".join(map(format_expression, arguments))
    return shape_env.add_variable(f"{function.__name__}({argument_source})", value)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`. This guards the plan on the value of `size`."""
    return 1 << max(int(size) - 1, 0).bit_length()
