"""The price of a lossy change: how differently this server rates the same tokens, beyond the reference's own noise."""

from math import sqrt

from ..presets.schema import Preset
from ..records.results import Measurement, Price
from ..workloads.divergence import price_between
from ..workloads.formulas import rescoring_figures
from .baseline import Entry

BROKEN_KL = 0.25  # where the preset names no price; 4-bit weights cost about an eighth of this
NOISES = 2.5  # a server that differs from itself may differ from its baseline by so many times that
TIMES_THE_TAIL = 10
ROUNDING = 1e-6  # a KL under this is no price
_NOISIEST = Price("", 0.06, 0.0, 0.88, 0.2)  # or a broken baseline would excuse anything


def price_in_words(price: Price | None) -> str:
    """Gives the end of a sentence about a gain."""
    if price is None:
        return "but its effect on the answers was not measured"
    return "with no change to the model's predictions" if price.kl <= ROUNDING else f"for {price}"


def drift_figures(entry: Entry, measurement: Measurement) -> dict[str, float]:
    figures, price = (
        rescoring_figures(entry.scored, measurement.scored),
        price_between(entry.rated, measurement.rated),
    )
    return figures | (
        {"price_kl": price.kl, "price_kl_tail": price.tail, "price_agreement": price.agreement}
        if price
        else {}
    )


def own_noise(entry: Entry) -> Price:
    found = price_between(entry.rated, entry.rated_again) or Price("", 0.0, 0.0, 1.0, 0.0)
    kl, change = min(found.kl, _NOISIEST.kl), min(found.logprob_change, _NOISIEST.logprob_change)
    return Price(found.where, kl, found.tail, max(found.agreement, _NOISIEST.agreement), change)


def most_kl(entry: Entry, preset: Preset) -> float:
    return (preset.gate.max_kl or BROKEN_KL) + NOISES * own_noise(entry).kl


def is_accepted(entry: Entry, measurement: Measurement, preset: Preset) -> bool:
    """Whether the preset names a price, and this run is within it."""
    price = price_between(entry.rated, measurement.rated)
    return bool(preset.gate.max_kl and price and price.kl <= most_kl(entry, preset))


def widest_parting(price: Price) -> float:
    """Gives the largest lead, in nats, that a token can lose at this price."""
    # To lose a lead of g to one rival takes a KL of about g * g / 8. The worst place may be well past the tail.
    return sqrt(8 * TIMES_THE_TAIL * price.tail)


def explains_new_text(entry: Entry, measurement: Measurement) -> bool:
    """A fault in decoding changes the text and costs no KL here. A lossy change costs some."""
    price = price_between(entry.rated, measurement.rated)
    return bool(price and price.kl > max(1e-6, 1.5 * own_noise(entry).kl))
