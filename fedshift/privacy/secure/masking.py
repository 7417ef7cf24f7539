"""Secure aggregation, after Bonawitz et al. (2017).

1. Deal. Each site has two fresh secrets, and sends each neighbour a sealed Shamir share of both.
   It also hands in the seed that it has with each neighbour, encrypted under the second.
2. Mask. It adds to its vector a mask from the first secret, and one from each of those seeds. One
   of a pair adds theirs and the other subtracts it. A pair's masks also follow from all that each
   was sent, so they cancel only if both were sent the same.
3. Confirm. Witnesses tell every site, under seal, which vectors they were told had come in.
4. Reveal. If enough were told as it was, a site hands over one share for each neighbour: of the
   first secret if its vector came in, and of the second if not. The server can then take all
   masks off the total, and no more.

As in Ma et al. (2023), a pair agrees on one key for a run, and derives each sum's seed from it.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from math import prod
from typing import NamedTuple

import numpy as np
import shamirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedshift.errors import RunError
from fedshift.privacy.secure.fixed_point import Words
from fedshift.privacy.secure.group import FEWEST_SITES, KEY_BYTES, Group

PRIME = 2**127 - 1
SHARE_BYTES, NONCE_BYTES, TAG_BYTES, COUNT_BYTES = 16, 12, 16, 4
SEAL_BYTES = 16
# A box has the pair's encrypted seed and the dealer's minimum, and then the two shares, sealed.
HEAD_BYTES = KEY_BYTES + COUNT_BYTES
BOX_BYTES = HEAD_BYTES + NONCE_BYTES + TAG_BYTES + 2 * SHARE_BYTES


class _Pair(NamedTuple):
    """The two keys that a site has with one peer."""

    key: bytes
    channel: AESGCM


class Party:
    """A site's side. All follows from `secret`, so nothing need be kept between the steps.

    The caller must see to it that a group masks once, and confirms or reveals for one list only.
    """

    def __init__(self, secret: bytes, minimum: int = FEWEST_SITES) -> None:
        self._secret, self.minimum = secret, minimum
        self._key = X25519PrivateKey.from_private_bytes(_derived(secret, b"channel"))
        self.public = self._key.public_key().public_bytes_raw()
        self._pair = lru_cache(maxsize=1024)(self._agree)
        self._opened = lru_cache(maxsize=1)(self._open)

    def place(self, group: Group) -> int:
        if self.public not in group.places:
            raise RunError("Its key is not among those of this sum. Was its folder replaced?")
        return group.places[self.public]

    def deal(self, group: Group) -> bytes:
        """A box for each site of its circle."""
        circle, seeds = group.circle(self.place(group)), self._seeds(group)
        kept = _toggled(b"".join(self._seed(group, peer) for peer in circle), seeds[1], group)
        shares = [shamirs.shares(seed, len(circle), PRIME, group.threshold, True) for seed in seeds]
        minimum, boxes = self.minimum.to_bytes(COUNT_BYTES), list[bytes]()
        for peer, seed, own, paired in zip(circle, kept, *shares, strict=True):
            head, nonce = seed + minimum, secrets.token_bytes(NONCE_BYTES)
            channel, label = self._pair(group.keys[peer]).channel, group.id + self.public + head
            boxes += head, nonce, channel.encrypt(nonce, _bytes(own[1]) + _bytes(paired[1]), label)
        return b"".join(boxes)

    def mask(self, group: Group, boxes: bytes, vector: Words, asked: bytes) -> Words:
        place, (own, _) = self.place(group), self._seeds(group)
        masked = vector + _mask(_bytes(own), group.id, len(vector))
        for peer, (head, _) in self._opened(group, boxes).items():
            if peer != place:
                _add_pair_mask(masked, self._seed(group, peer), asked, place < peer)
            elif minimum_of(head) != self.minimum:
                raise RunError("Its --min-sites has changed since it dealt for this sum.")
        return masked

    def confirm(self, group: Group, summed: Collection[int]) -> bytes:
        """A seal on the list for each site of the group."""
        said = self.public + group.id + packed(summed, group.size)
        return b"".join(self._seal(peer, said) for peer in group.keys)

    def reveal(self, group: Group, boxes: bytes, summed: frozenset[int], seals: bytes) -> bytes:
        """It holds the sum to its neighbours' minimums too, since its shares would open theirs."""
        opened = self._opened(group, boxes)
        if self.place(group) not in summed or not group.can_open(summed):
            raise RunError(f"It refuses to unmask a sum of {len(summed)} of {group.size} sites.")
        if any(minimum_of(opened[p][0]) > len(summed) for p in opened if p in summed):
            raise RunError(f"A site joins no sum of only {len(summed)} sites (--min-sites).")
        if group.needs_witnesses(summed):
            told = group.id + packed(summed, group.size)
            witnesses = [group.keys[place] for place in group.witnesses]
            expected = (self._seal(witness, witness + told) for witness in witnesses)
            if sum(map(secrets.compare_digest, expected, _cut(seals, SEAL_BYTES))) < group.quorum:
                raise RunError("Too few sites confirm that they were told of the same dropouts.")
        return b"".join(
            shares[:SHARE_BYTES] if peer in summed else shares[SHARE_BYTES:]
            for peer, (_, shares) in opened.items()
        )

    def _open(self, group: Group, boxes: bytes) -> dict[int, tuple[bytes, bytes]]:
        """The head and the shares of each box, which vouches for its group and its sender."""
        opened = {}
        for at, peer in enumerate(group.circle(self.place(group))):
            box, key = boxes[at * BOX_BYTES : (at + 1) * BOX_BYTES], group.keys[peer]
            head, sealed = box[:HEAD_BYTES], box[HEAD_BYTES:]
            try:
                shares = self._pair(key).channel.decrypt(
                    sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], group.id + key + head
                )
            except (InvalidTag, ValueError):
                raise RunError("The shares that it got are not those of its peers.") from None
            opened[peer] = head, shares
        return opened

    def _seal(self, peer: bytes, said: bytes) -> bytes:
        return _keyed(self._pair(peer).key, b"seal" + said)[:SEAL_BYTES]

    def _seed(self, group: Group, peer: int) -> bytes:
        return _keyed(self._pair(group.keys[peer]).key, b"seed" + group.id)

    def _seeds(self, group: Group) -> tuple[int, int]:
        own, paired = _cut(_derived(self._secret, b"seeds" + group.id), SHARE_BYTES)
        return int.from_bytes(own) % PRIME, int.from_bytes(paired) % PRIME

    def _agree(self, peer: bytes) -> _Pair:
        key = _derived(self._key.exchange(X25519PublicKey.from_public_bytes(peer)), b"pair")
        return _Pair(key, AESGCM(_keyed(key, b"boxes")))


def minimum_of(deal: bytes) -> int:
    return int.from_bytes(deal[KEY_BYTES:HEAD_BYTES])


def packed(places: Collection[int], size: int) -> bytes:
    """A bit for each site."""
    return np.packbits(np.bincount(list(places), minlength=size)).tobytes()


def boxes_for(group: Group, deals: Mapping[int, bytes]) -> dict[int, bytes]:
    """For each site, the boxes that its circle dealt it."""
    boxes = {
        dealer: dict(zip(group.circle(dealer), _cut(deal, BOX_BYTES), strict=True))
        for dealer, deal in deals.items()
    }
    return {to: b"".join(boxes[peer][to] for peer in group.circle(to)) for to in deals}


def seals_for(place: int, group: Group, confirmed: Mapping[int, bytes]) -> bytes:
    """Each witness's seal for this site, or zeros."""
    own, none = slice(place * SEAL_BYTES, (place + 1) * SEAL_BYTES), bytes(SEAL_BYTES)
    return b"".join(confirmed[w][own] if w in confirmed else none for w in group.witnesses)


def unmask(
    total: Words,
    group: Group,
    deals: Mapping[int, bytes],
    summed: Collection[int],
    revealed: Mapping[int, bytes],
    asked: bytes,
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
            total -= _mask(_bytes(seed), group.id, len(total))
            continue
        kept = b"".join(box[:KEY_BYTES] for box in _cut(deals[place], BOX_BYTES))
        for peer, paired in zip(group.circle(place), _toggled(kept, seed, group), strict=True):
            if peer in summed:  # add the half that the site would have
                _add_pair_mask(total, paired, asked, place < peer)


def _recovered(points: Sequence[tuple[int, bytes]]) -> int:
    """Interpolation is linear, and most secrets are known at the same points."""
    xs, ys = tuple(x for x, _ in points), [int.from_bytes(y) for _, y in points]
    return sum(w * y for w, y in zip(_lagrange_weights(xs), ys, strict=True)) % PRIME


@lru_cache(maxsize=1024)
def _lagrange_weights(xs: tuple[int, ...]) -> list[int]:
    """For the value at 0. `shamirs.interpolate` takes milliseconds for each secret."""
    return [prod(o * pow(o - x, -1, PRIME) for o in xs if o != x) % PRIME for x in xs]


def _add_pair_mask(vector: Words, seed: bytes, asked: bytes, plus: bool) -> None:
    (np.add if plus else np.subtract)(vector, _mask(seed, asked, len(vector)), out=vector)


def _mask(seed: bytes, purpose: bytes, words: int) -> Words:
    """AES in counter mode. GCM less its tag is that, and the library's quickest way to it."""
    cipher = AESGCM(_keyed(seed, b"mask" + purpose))
    return np.frombuffer(cipher.encrypt(bytes(NONCE_BYTES), _zeros(8 * words), None), "<u8", words)


def _toggled(seeds: bytes, secret: int, group: Group) -> list[bytes]:
    """A site's seeds with its neighbours, each encrypted, or else decrypted again."""
    stream = _mask(_bytes(secret), b"seeds" + group.id, len(seeds) // 8)
    return _cut((np.frombuffer(seeds, "<u8") ^ stream).tobytes(), KEY_BYTES)


_zeros = lru_cache(maxsize=1)(bytes)


def _keyed(key: bytes, text: bytes) -> bytes:
    """For keys that are uniform already. It takes a tenth of HKDF's time."""
    return blake2b(text, key=key, digest_size=KEY_BYTES).digest()


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedshift " + purpose).derive(secret)


def _bytes(number: int) -> bytes:
    return number.to_bytes(SHARE_BYTES)


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]
