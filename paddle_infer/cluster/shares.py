"""The former name."""

from paddle_infer.cluster.reservations import Reservation

Share = Reservation
