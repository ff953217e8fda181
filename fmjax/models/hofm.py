"""Higher-order FMs. Blondel, Fujino, Ueda and Ishihata (2016).

Order t adds Σ_f Σ_{i₁<…<iₜ} Π vᵢf xᵢ, with factors of its own. That is the elementary symmetric
polynomial eₜ of the numbers vᵢf xᵢ, which Newton's identities give from their power sums
p_d = Σᵢ (vᵢf xᵢ)ᵈ, in time linear in the row:  t·eₜ = Σ_d (−1)ᵈ⁻¹ e_{t−d} p_d.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pool, Tree, pooled_score

# A product of three small numbers has almost no gradient, and a penalty holds it at zero. So the
# higher orders start larger, and with less of a penalty.
HIGHER_SCALE, HIGHER_PENALTY = 10, 0.05


def elementary(powers: list[Array], last: Array) -> Array:
    """Σ_f eₜ, from p₁ … p_{t−1} for each factor and from Σ_f pₜ."""
    order, e = len(powers) + 1, [1.0]

    def newton(t: int) -> Any:
        return sum((-1) ** d * e[t - 1 - d] * p for d, p in enumerate(powers[:t])) / t

    for t in range(1, order):
        e.append(newton(t))
    return jnp.sum(newton(order)) + (-1) ** (order - 1) * last / order


@cache
def hofm(order: int) -> Model:
    names = {t: "v" if t == 2 else f"v{t}" for t in range(2, order + 1)}

    def init(
        key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
    ) -> Tree:
        params = linear_init(features)
        for t, name in names.items():
            own = start._replace(scale=start.scale * (HIGHER_SCALE if t > 2 else 1))
            params[name] = own.factors(jax.random.fold_in(key, t), (features, rank))
        return params

    def term(row: Tree) -> tuple[Tree, ...]:
        terms: list[Tree] = [{1: row["w"]}, *({} for _ in names)]
        for t, name in names.items():
            for d in range(1, t + 1):
                terms[d - 1][t] = jnp.sum(row[name] ** d) if d == t else row[name] ** d
        return tuple(terms)

    def head(shared: Tree, sums: tuple[Tree, ...]) -> Array:
        orders = (elementary([p[t] for p in sums[: t - 1]], sums[t - 1][t]) for t in names)
        return shared["w0"] + sums[0][1] + sum(orders)

    def grad(params: Tree, x: Array) -> Tree:
        """∂eₜ/∂zᵢ is e_{t−1} of the numbers without zᵢ, which is e_{t−1} − zᵢ · (that of t − 2)."""
        found = {"w0": jnp.ones_like(params["w0"]), "w": x}
        for t, name in names.items():
            z = x[:, None] * params[name]
            without = jnp.ones_like(z)
            for d in range(1, t):
                without = jnp.sum(z * without, 0, keepdims=True) / d - z * without
            found[name] = x[:, None] * without
        return found

    tables = {"w0": False, "w": True} | dict.fromkeys(names.values(), True)
    pool = Pool(term, head)
    penalties = {name: HIGHER_PENALTY for t, name in names.items() if t > 2}
    return Model(
        tables, init, pooled_score(tables, pool), grad, pool, penalties=penalties, settled=True
    )
