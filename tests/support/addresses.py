"""Where each element of a pool lies, by the table in docs/architecture.md and nothing else."""

import numpy as np

from pdmesh.kv.geometry import GroupKind, Layout


def element_indices(geometry, group, is_key, pages, tokens, heads):
    """Indices into the group's region, in elements, as [layer, token, head, dim]."""
    size, count, vector = geometry.page_size, group.num_heads, 16 // geometry.dtype.element_bytes
    dims = group.key_dim if is_key else group.value_dim
    layer, token, head, d = np.meshgrid(
        range(group.num_layers), tokens, heads, range(dims), indexing="ij"
    )
    page, t, h = np.array(pages)[token // size], token % size, head - group.first_head
    if geometry.layout is Layout.NHD:
        within = np.ravel_multi_index((t, h, d), (size, count, dims))
    elif geometry.layout is Layout.HND:
        within = np.ravel_multi_index((h, t, d), (count, size, dims))
    elif is_key:
        within = np.ravel_multi_index(
            (h, d // vector, t, d % vector), (count, dims // vector, size, vector)
        )
    else:
        within = np.ravel_multi_index(
            (h, t // vector, d, t % vector), (count, size // vector, dims, vector)
        )
    stored = group.key_dim + (group.value_dim if group.kind is GroupKind.KV else 0)
    item = (page * group.num_layers + layer) * size * count * stored
    return item + (0 if is_key else size * count * group.key_dim) + within
