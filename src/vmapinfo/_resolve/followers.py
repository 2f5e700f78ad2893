"""Finds the stores that view or mirror a stack, as detached and target weights do.

They belong to that stack, so a working layer that they happen to fit is not their template.
"""

from __future__ import annotations

from itertools import chain

from torch import nn

from vmapinfo._compat.modules import is_layer
from vmapinfo._compat.tensors import is_lazy, storage_id
from vmapinfo._resolve.matching import Followers
from vmapinfo._resolve.names import says_target, shared_words
from vmapinfo._resolve.tree import Binding, Node, TemplateGuess, is_trained_kind
from vmapinfo._resolve.walk import Walk, guess_for


def find_followers(walk: Walk) -> tuple[Followers, list[TemplateGuess]]:
    """Those that a walk has paired with such a layer, and the guesses by which a run may object."""
    doubtful = {binding: owner for owner, binding in walk.found if _is_doubtful(owner, binding)}
    followers: dict[int, nn.Module] = {}
    guesses = []
    online = [pair for pair in walk.found if doubtful and not says_target(pair[1].store_name)]
    certain = [pair for pair in online if pair[1] not in doubtful]
    originals = [pair for pair in online if not _is_copy(pair[1])]
    for binding, owner in doubtful.items():
        candidates = chain(
            (pair for pair in originals if _mirrors(binding, pair[1])) if _is_copy(binding) else (),
            (pair for pair in certain if _views(binding, pair[1])),
        )
        stacks = (
            other
            for other_owner, other in candidates
            if other.template is not binding.template
            # A copy of a stack's owner has a copy of its template.
            and not _is_same_place(owner, binding, other_owner, other)
        )
        if stack := next(stacks, None):
            guess = guess_for(owner, binding)._replace(is_template=False, is_noted=False)
            if not walk.settled.get(guess.path):
                followers[id(binding.replaced[0])] = stack.template
                guesses.append(guess)
    return followers, [guess for guess in guesses if guess.path not in walk.settled]


def _name_in(owner: Node, binding: Binding) -> str | None:
    children = owner.module._modules.items() if owner.module is not None else ()
    return next((name for name, child in children if child is binding.template), None)


def _is_doubtful(owner: Node, binding: Binding) -> bool:
    """Whether only its shapes pair a store with a layer, in an owner that holds more than these."""
    if binding.guess is None or binding.replaced[0] is None or owner.module is None:
        return False
    name = _name_in(owner, binding)
    if name is None or shared_words(binding.store_name, name):
        return False
    children = owner.module._modules.values()
    return len(children) > 2 or sum(map(is_layer, children)) > 1


def _is_same_place(owner: Node, binding: Binding, other_owner: Node, other: Binding) -> bool:
    is_same_class = type(owner.module) is type(other_owner.module)
    return is_same_class and _name_in(owner, binding) == _name_in(other_owner, other)


def _is_copy(binding: Binding) -> bool:
    is_trained = any(map(is_trained_kind, binding.weights.values()))
    return says_target(binding.store_name) or not is_trained


def _mirrors(store: Binding, stack: Binding) -> bool:
    pairs = ((tensor, stack.weights[key]) for key, tensor in store.weights.items())
    return store.weights.keys() == stack.weights.keys() and all(
        not (is_lazy(a) or is_lazy(b)) and a.shape == b.shape for a, b in pairs
    )


def _views(store: Binding, stack: Binding) -> bool:
    pairs = ((tensor, stack.weights[key]) for key, tensor in store.weights.items())
    return _mirrors(store, stack) and all(storage_id(a) == storage_id(b) for a, b in pairs)
