"""The shop's tools. Each public method is one, and its signature and docstring are what the model sees."""

from typing import Literal


class Shop:
    def __init__(self, state):
        """`state` is this episode's own copy. Change it in place: it is checked at the end."""
        self.orders = state["orders"]

    def find_order(self, number: int) -> dict:
        """Look up an order.

        Args:
            number: As on the customer's receipt.
        """
        if str(number) not in self.orders:
            raise ValueError(f"there is no order {number}")  # The model reads this, and may try again.
        return self.orders[str(number)]

    # These two do not enforce the prompt's rules, since keeping them is what the model has to learn.
    def cancel_order(self, number: int, reason: Literal["mistake", "not needed"]) -> str:
        """Cancel an order, and refund it."""
        order = self.find_order(number)
        order.update(status="cancelled", reason=reason)
        return f"Cancelled. The refund is ${order['price']}."

    def change_address(self, number: int, address: str) -> str:
        """Send an order somewhere else."""
        self.find_order(number)["address"] = address
        return "Changed."


def rambles(case):
    """A rule of the reward."""
    return any(len(reply.split()) > 40 for reply in case.replies)
