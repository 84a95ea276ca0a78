"""Where each element of a KV cache lies, by the documented layouts and not by pdmesh's views."""

import numpy as np

from pdmesh.kv.geometry import GroupKind, Layout

VECTOR_BYTES = 16


def element_indices(geometry, group, is_key, pages, tokens, heads):
    """Returns indices into the group's region, in elements, as [layer, token, head, dim]."""
    page_size = geometry.page_size
    num_heads = group.num_heads
    head_dim = group.key_dim if is_key else group.value_dim
    vector = VECTOR_BYTES // geometry.dtype.element_bytes
    layer, position, model_head, dim = np.meshgrid(
        range(group.num_layers), tokens, heads, range(head_dim), indexing="ij"
    )
    page = np.array(pages)[position // page_size]
    token = position % page_size
    head = model_head - group.first_head

    if geometry.layout is Layout.NHD:
        index = (token, head, dim)
        shape = (page_size, num_heads, head_dim)
    elif geometry.layout is Layout.HND:
        index = (head, token, dim)
        shape = (num_heads, page_size, head_dim)
    elif is_key:
        index = (head, dim // vector, token, dim % vector)
        shape = (num_heads, head_dim // vector, page_size, vector)
    else:
        index = (head, token // vector, dim, token % vector)
        shape = (num_heads, page_size // vector, head_dim, vector)

    key_elements = page_size * num_heads * group.key_dim
    value_elements = page_size * num_heads * group.value_dim if group.kind is GroupKind.KV else 0
    layer_start = (page * group.num_layers + layer) * (key_elements + value_elements)
    item_start = layer_start if is_key else layer_start + key_elements
    return item_start + np.ravel_multi_index(index, shape)
