"""Finding the actor's chain of layers among the other tensors of a training checkpoint."""

import re
from collections.abc import Iterator
from contextlib import suppress

from distill.core.errors import DistillError
from distill.core.spaces import Interface
from distill.teachers.checkpoints import Tensors
from distill.teachers.layers import in_order, take_layers
from distill.teachers.network import Layer, is_chain, linear

# What a tensor is for, by the words of one part of its dotted name.
_ACTOR = re.compile(r"\b(actor|policy|pi|controller)\b")
_TRAINING = re.compile(r"\b(targ(et)?|tgt|old|opt|optim\w*|sched\w*|rng|log (alpha|temp))\b")
_DEVIATION = re.compile(r"\b(log ?(std|sigma|var)|std|sigma|var param)\b")
_VALUE = re.compile(r"\b(critics?|values?|v|vf)\b")
_ACTION_VALUE = re.compile(r"\b(q|qf|qnet|qnetwork)\b")
_MOST_LISTED = 4


def _says(role: re.Pattern[str], key: str) -> bool:
    """A part such as `actor_critic` holds both, and so is not the critic."""
    parts = (" ".join(re.findall("[a-z]+", part.lower())) for part in key.split("."))
    return any(role.search(part) and not (role is _VALUE and _ACTOR.search(part)) for part in parts)


def _without(tensors: Tensors, *roles: re.Pattern[str]) -> Tensors:
    return {key: t for key, t in tensors.items() if not any(_says(role, key) for role in roles)}


def under(tensors: Tensors, root: str) -> Tensors:
    return {key[len(root) :]: tensor for key, tensor in tensors.items() if key.startswith(root)}


def find_actor(tensors: Tensors, env: Interface | None) -> Tensors:
    """The tensors that an action depends on. Where no choice gives a chain, the likeliest.

    With discrete actions, a network of values may be the one that acts.
    """
    trained = _without(tensors, _TRAINING, _DEVIATION)
    acting = _without(trained, _VALUE, _ACTION_VALUE)
    choices = [acting]
    if env is None or env.actions.discrete:
        choices += [_without(trained, _VALUE), trained]
    roots = dict.fromkeys(root for key in acting for root in _roots(key, _ACTOR))
    named = [{key: acting[key] for key in acting if key.startswith(root)} for root in roots]
    chains = [(choice, layers) for choice in choices if (layers := _chain(choice))]
    chains += [(c, layers) for c in named if len(named) == 1 and (layers := _chain(c))]
    fitting = (choice for choice, layers in chains if _fits(layers, env))
    return next(fitting, chains[0][0] if chains else acting or trained or tensors)


def _roots(key: str, role: re.Pattern[str]) -> Iterator[str]:
    """The start of the key, up to the first part that names that role."""
    parts = key.split(".")[:-1]
    for index, part in enumerate(parts):
        if _says(role, part):
            yield ".".join(parts[: index + 1]) + "."
            return


def _chain(tensors: Tensors) -> list[Layer]:
    """All of its linear layers in order, if they form one chain."""
    named = take_layers(dict(tensors))
    layers = [named[name] for name in in_order(named, ordered=True)]
    return layers if is_chain([linear(*layer) for layer in layers]) else []


def _fits(layers: list[Layer], env: Interface | None) -> bool:
    if env is None:
        return True
    (_, inputs), (outputs, _), size = layers[0][0].shape, layers[-1][0].shape, env.actions.size
    return inputs == env.states and (not size or outputs in (size, 2 * size))


def rival_networks(tensors: Tensors) -> list[Tensors]:
    """Its top-level parts that are each a whole chain, with the first one's inputs and outputs."""
    heads = dict.fromkeys(key.partition(".")[0] + "." for key in tensors)
    parts = ({key: t for key, t in tensors.items() if key.startswith(head)} for head in heads)
    sized = [
        (part, (layers[0][0].shape[1], len(layers[-1][0])))
        for part in parts
        if len(layers := _chain(part)) > 1
    ]
    return [part for part, sizes in sized if sizes == sized[0][1]][:_MOST_LISTED]


def has_free_deviation(tensors: Tensors) -> bool:
    """Whether it has a Gaussian's deviation that no layer gives, as an on-policy actor has."""
    return any(
        _says(_DEVIATION, key) and not re.search(r"\b(weight|bias)$|noise", key) and tensor.ndim
        for key, tensor in _without(tensors, _TRAINING).items()
    )


def critics(tensors: Tensors) -> Iterator[list[Layer]]:
    """The plain networks that are named as a critic is. Of TD3's twins, the first."""
    tensors = _without(tensors, _TRAINING)
    roots = (
        root for key in tensors for role in (_VALUE, _ACTION_VALUE) for root in _roots(key, role)
    )
    for root in dict.fromkeys(roots):
        rest = under(tensors, root)
        with suppress(DistillError):  # the actor is still good without
            named = take_layers(rest)
            if set(named) == {f"l{index}." for index in range(1, 7)}:
                named = {name: named[name] for name in ("l1.", "l2.", "l3.")}
            if not rest:
                yield [named[name] for name in in_order(named, ordered=False)]
