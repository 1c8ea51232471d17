# format: 1
# scenario: "sums"
# task: "Double 4."
def double(x):
    return 2 * x

