"""Predicts a mesh's latency and throughput from measured costs, with no model and no waiting.

calibration ─▶ costs ─┐
              recipe ─┴▶ deployment ─▶ mesh: the real router, and workers with the real
                                       scheduler, whose steps take time on a virtual clock
"""
