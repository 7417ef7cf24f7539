"""Secure aggregation, after Bonawitz et al. (2017).

1. Deal. Each site has two fresh secrets, and sends each neighbour a sealed Shamir share of both.
2. Mask. It adds to its vector a mask from the first, and one that it agrees with each neighbour
   from the second. One of a pair adds theirs and the other subtracts it.
3. Reveal. For each neighbour it hands over one share: of the first secret if its vector came in,
   and of the second if not. The server can then take all masks off the total, and no more.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np
import shamirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedshift.aggregation.fixed_point import Words
from fedshift.aggregation.group import KEY_BYTES, Group
from fedshift.errors import RunError

PRIME = 2**127 - 1
SHARE_BYTES, NONCE_BYTES, TAG_BYTES = 16, 12, 16
# The dealer's public masking key, and then the two shares, sealed for one neighbour.
BOX_BYTES = KEY_BYTES + NONCE_BYTES + 2 * SHARE_BYTES + TAG_BYTES


class Party:
    """A site's side. All follows from `secret`, so nothing need be kept between the steps.

    The caller must see to it that a group masks once, and reveals for one set of sites only.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._key = X25519PrivateKey.from_private_bytes(_derived(secret, b"channel"))
        self.public = self._key.public_key().public_bytes_raw()
        self._channel = lru_cache(maxsize=256)(self._agree_on_channel)

    def place(self, group: Group) -> int:
        if self.public not in group.places:
            raise RunError("Its key is not among those of this sum. Was its folder replaced?")
        return group.places[self.public]

    def deal(self, group: Group) -> bytes:
        """A box for each site of its circle."""
        circle, seeds = group.circle(self.place(group)), self._seeds(group)
        public = _masking_key(seeds[1]).public_key().public_bytes_raw()
        shares = [shamirs.shares(seed, len(circle), PRIME, group.threshold, True) for seed in seeds]
        boxes = []
        for peer, own, paired in zip(circle, *shares, strict=True):
            nonce, both = secrets.token_bytes(NONCE_BYTES), _bytes(own[1]) + _bytes(paired[1])
            label = group.id + self.public + public
            boxes += [public, nonce, self._channel(group.keys[peer]).encrypt(nonce, both, label)]
        return b"".join(boxes)

    def mask(self, group: Group, boxes: bytes, vector: Words) -> Words:
        place, (own, paired) = self.place(group), self._seeds(group)
        key, masked = _masking_key(paired), vector + _stream(_bytes(own), group, len(vector))
        for peer, (public, _) in self._opened(group, boxes).items():
            if peer != place:
                _add_pair_mask(masked, group, key, public, place < peer)
        return masked

    def reveal(self, group: Group, boxes: bytes, summed: Collection[int]) -> bytes:
        place = self.place(group)
        if place not in summed or not group.can_open(summed, place):
            raise RunError(f"It refuses to unmask a sum of {len(summed)} of {group.size} sites.")
        return b"".join(
            shares[:SHARE_BYTES] if peer in summed else shares[SHARE_BYTES:]
            for peer, (_, shares) in self._opened(group, boxes).items()
        )

    def _opened(self, group: Group, boxes: bytes) -> dict[int, tuple[bytes, bytes]]:
        """Each neighbour's masking key and shares. The seal vouches for that key and the group."""
        peers, opened = group.circle(self.place(group)), {}
        try:
            for peer, box in zip(peers, _cut(boxes, BOX_BYTES), strict=True):
                public, nonce = box[:KEY_BYTES], box[KEY_BYTES : KEY_BYTES + NONCE_BYTES]
                sealed, label = box[KEY_BYTES + NONCE_BYTES :], group.id + group.keys[peer] + public
                opened[peer] = public, self._channel(group.keys[peer]).decrypt(nonce, sealed, label)
        except (InvalidTag, ValueError):
            raise RunError("The shares that it was handed are not those of its peers.") from None
        return opened

    def _seeds(self, group: Group) -> tuple[int, int]:
        own, paired = _cut(_derived(self._secret, b"seeds" + group.id), SHARE_BYTES)
        return int.from_bytes(own) % PRIME, int.from_bytes(paired) % PRIME

    def _agree_on_channel(self, peer: bytes) -> ChaCha20Poly1305:
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(peer))
        return ChaCha20Poly1305(_derived(shared, b"shares"))


def delivered(group: Group, deals: Mapping[int, bytes]) -> dict[int, bytes]:
    """For each site, the boxes that its circle dealt it."""
    boxes = {
        dealer: dict(zip(group.circle(dealer), _cut(deal, BOX_BYTES), strict=True))
        for dealer, deal in deals.items()
    }
    return {to: b"".join(boxes[peer][to] for peer in group.circle(to)) for to in deals}


def unmask(
    total: Words,
    group: Group,
    deals: Mapping[int, bytes],
    summed: Collection[int],
    revealed: Mapping[int, bytes],
) -> None:
    """In place. `total` is that of the `summed` sites' masked vectors."""
    held = defaultdict[int, dict[int, bytes]](dict)
    for holder, shares in revealed.items():
        for peer, share in zip(group.circle(holder), _cut(shares, SHARE_BYTES), strict=True):
            held[peer][holder] = share
    for place in deals:
        shares_of = held[place]
        points = [(x, shares_of[p]) for x, p in enumerate(group.circle(place), 1) if p in shares_of]
        seed = _recovered(points[: group.threshold])
        if place in summed:
            total -= _stream(_bytes(seed), group, len(total))
            continue
        key = _masking_key(seed)  # to add the halves of pairs that the site would have
        for peer in group.among(place, summed):
            _add_pair_mask(total, group, key, deals[peer][:KEY_BYTES], place < peer)


def _recovered(points: Sequence[tuple[int, bytes]]) -> int:
    weights = _lagrange_weights(tuple(x for x, _ in points))
    return sum(w * int.from_bytes(y) for w, (_, y) in zip(weights, points, strict=True)) % PRIME


@lru_cache(maxsize=256)
def _lagrange_weights(xs: tuple[int, ...]) -> list[int]:
    """Interpolation is linear, and the same shares are at hand for most secrets of most sums."""
    return [shamirs.interpolate([shamirs.share(x, int(x == at), PRIME) for x in xs]) for at in xs]


def _add_pair_mask(
    vector: Words, group: Group, key: X25519PrivateKey, peer: bytes, plus: bool
) -> None:
    mask = _stream(key.exchange(X25519PublicKey.from_public_bytes(peer)), group, len(vector))
    (np.add if plus else np.subtract)(vector, mask, out=vector)


def _stream(seed: bytes, group: Group, words: int) -> Words:
    cipher = Cipher(ChaCha20(_derived(seed, b"mask" + group.id), bytes(16)), mode=None)
    return np.frombuffer(cipher.encryptor().update(_zeros(8 * words)), "<u8")


_zeros = lru_cache(maxsize=1)(bytes)


def _masking_key(seed: int) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(_bytes(seed), b"masking key"))


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedshift " + purpose).derive(secret)


def _bytes(number: int) -> bytes:
    return number.to_bytes(SHARE_BYTES)


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]
