"""A failed step undoes the steps before it, last first: python examples/shapes/rollback.py"""

from pydantic import BaseModel

from perdure import AgentRuntime, Pipeline, Step


class Order(BaseModel):
    id: str
    cents: int


def reserve(order: Order) -> Order:
    print(f"Reserved stock for {order.id}")
    return order


def charge(order: Order) -> Order:
    print(f"Charged {order.cents} cents")
    return order


def ship(order: Order) -> str:
    raise ConnectionError("the carrier is down")


checkout = Pipeline(
    name="checkout",
    steps=[
        Step(reserve, rollback=lambda order: print(f"Released stock for {order['id']}")),
        Step(
            charge,
            validate=lambda order: order["cents"] > 0,
            rollback=lambda order: print(f"Refunded {order['cents']} cents"),
        ),
        ship,
    ],
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        result = runtime.run(checkout, Order(id="A7", cents=4200))
    print(result.error)
    print({step.name: step.status for step in result.step_results})
