from itertools import pairwise

from hypothesis import strategies as st


@st.composite
def splits(draw, data):
    """`data`, cut at arbitrary places."""
    cuts = draw(st.sets(st.integers(0, len(data)), max_size=30))
    return [data[start:end] for start, end in pairwise(sorted({0, len(data), *cuts}))]
