"""Quadkey encoding of a venue's map tile, shared by GeoSAN and ROTAN."""

from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.models.sampled import ConfigurableLossModel

TOKEN_DIGITS = 6
MAX_LATITUDE = 85.05112878  # The limit of the Web Mercator projection, in degrees.


class TileModel(ConfigurableLossModel):
    """Base class that encodes each distinct tile once per batch in training, and once for all queries in inference."""

    zoom: ClassVar[int]
    weight_dependent_caches = ("_tile_embeddings",)
    venue_dependent_caches = ("_tile_embeddings", "_tile_index")

    def encode_tiles(self, tokens: Tensor) -> Tensor:
        """Map quadkey tokens [tile_count, token_count] to tile vectors [tile_count, E]. Subclasses implement it."""
        raise NotImplementedError

    def embed_tiles(self, venues: Tensor) -> Tensor:
        """Return the tile vector of each venue.

        Args:
            venues: Venue indices of any shape.

        Returns:
            A tensor with the shape of `venues` and a trailing embedding axis.
        """
        tokens, venue_tiles = self._tile_index
        tiles = venue_tiles[venues]
        if not self.training:
            return nn.functional.embedding(tiles, self._tile_embeddings)
        if not tiles.is_cpu:  # `unique` would synchronize the host with the GPU.
            return self.encode_tiles(tokens[tiles.flatten()]).unflatten(0, tiles.shape)
        distinct_tiles, inverse_indices = tiles.unique(return_inverse=True)
        return nn.functional.embedding(inverse_indices, self.encode_tiles(tokens[distinct_tiles]))

    @cached_property
    def _tile_index(self) -> tuple[Tensor, Tensor]:
        """The tokens of each distinct tile, and the tile index of each venue."""
        tokens, venue_tiles = np.unique(
            compute_quadkey_tokens(self.scene.snapshot.venue_table, self.zoom), axis=0, return_inverse=True
        )
        return torch.from_numpy(tokens).to(self.device), torch.from_numpy(venue_tiles).to(self.device)

    @cached_property
    def _tile_embeddings(self) -> Tensor:
        """The vectors [tile_count, E] of all distinct tiles."""
        return torch.cat([self.encode_tiles(chunk) for chunk in self._tile_index[0].split(4096)])


def compute_quadkey_tokens(venues: VenueTable, zoom: int) -> np.ndarray:
    """Tokenise the quadkey of each venue's Web Mercator tile.

    Args:
        venues: Venues with `latitude` and `longitude` in degrees.
        zoom: Zoom level, which is the number of base-4 digits in a quadkey.

    Returns:
        Integers [venue_count, zoom - TOKEN_DIGITS + 1], one for each window of `TOKEN_DIGITS` consecutive digits.
    """
    sine = np.sin(np.radians(np.clip(venues.latitude, -MAX_LATITUDE, MAX_LATITUDE)))
    unit_xy = np.stack([(venues.longitude + 180) / 360, 0.5 - np.arctanh(sine) / (2 * np.pi)])
    pixel_count = 256 << zoom
    tile_xy = np.clip(unit_xy * pixel_count + 0.5, 0, pixel_count - 1).astype(np.int64) >> 8
    x_bits, y_bits = tile_xy[..., None] >> np.arange(zoom)[::-1] & 1
    digit_windows = np.lib.stride_tricks.sliding_window_view(x_bits + 2 * y_bits, TOKEN_DIGITS, axis=1)
    return digit_windows @ 4 ** np.arange(TOKEN_DIGITS)[::-1]
