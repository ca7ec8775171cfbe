"""Draws the README's chart: our lead over the fastest peer."""

from statistics import median
from xml.sax.saxutils import escape

#: By row: what the work is, and who counts as a peer.
HEADLINES = {
    "remote-load": ("Restore from S3", ["Run:ai", "s3torchconnector", "boto3"]),
    "remote-save": ("Upload to S3", ["s3torchconnector", "boto3"]),
    "load": (
        "Restore from a file",
        ["torch.load", "torch.load mmap", "Run:ai", "safetensors mmap", "safetensors pread"],
    ),
    "load-into": ("Restore into a model", ["torch.load + load_state_dict"]),
    "save": ("Save to a file", ["torch.save", "safetensors"]),
    "decode-scalars": ("Decode scalar features", ["tf.data"]),
    "decode-tokens": ("Decode tokens", ["tf.data"]),
    "decode-images": ("Decode images as bytes", ["tf.data", "tfrecord"]),
}
_LEFT, _WIDTH, _ROW, _TOP = 180, 340, 28, 44


def draw(leads):
    bars = []
    for name, (work, peers) in HEADLINES.items():
        peer = min(peers, key=lambda each: median(leads[name][each]))
        bars.append((work, peer, leads[name][peer]))
    scale, height = _WIDTH / max(max(ratios) for _, _, ratios in bars), _TOP + _ROW * len(bars) + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {height}" font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the fastest peer: median and range</text>',
    ]
    for number, (work, peer, ratios) in enumerate(bars):
        y, (low, high) = _TOP + _ROW * number, (_LEFT + scale * each(ratios) for each in (min, max))
        parts += [
            f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(work)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{scale * median(ratios):.0f}" height="19" fill="#6aa9dd"/>',
            f'<path d="M{low:.0f} {y + 9.5}H{high:.0f}" stroke="#123"/>',
            f'<text x="{high + 8:.0f}" y="{y + 14}">{median(ratios):.1f}x {escape(peer)}</text>',
        ]
    parts += [
        f'<path d="M{_LEFT + scale:.0f} {_TOP - 6}V{height - 24}" stroke="#123" stroke-dasharray="3"/>',
        f'<text x="{_LEFT + scale:.0f}" y="{height - 8}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
