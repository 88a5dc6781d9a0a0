"""A site's package as the first release of the overlay knew it. Do not edit or regenerate.

That release's `gate` wrote gate_records/.
"""
