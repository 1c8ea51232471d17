# format: 1
# scenario: "sums"
# task: "Quadruple 4."
def quadruple(x):
    return double(double(x))

