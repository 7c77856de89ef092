"""A griffe extension, which lists the methods that `Transformer` takes from other files."""

from griffe import ExprAttribute, ExprCall, Extension, Function, Parameter, Parameters


class BorrowedMethods(Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "interp":
            return
        model = pkg["model.transformer.Transformer"]
        for name, member in model.attributes.items():
            value = member.value
            is_property = isinstance(value, ExprCall) and str(value.function) == "property"
            source = value.arguments[0] if is_property else value
            if not (isinstance(source, ExprAttribute) and str(source).endswith(f".{name}")):
                continue
            function = pkg.modules_collection[source.canonical_path]
            if is_property:
                member.docstring, member.value = function.docstring, None
            elif function.is_function:
                own = Parameters(Parameter("self"), *list(function.parameters)[1:])
                method = Function(name, parameters=own, returns=function.returns)
                method.docstring = function.docstring
                model.set_member(name, method)
