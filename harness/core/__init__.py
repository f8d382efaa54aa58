"""What the driver and the workers share: jobs, evidence, the judge and its words. Standard library
only.

Workers may run on Python 3.9, where `serial` evaluates these modules' annotations. So they say
`Optional`.
"""
