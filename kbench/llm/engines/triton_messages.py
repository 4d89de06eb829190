"""The fields of Triton's gRPC messages that kbench uses, numbered as in its grpc_service.proto.

tritonclient has generated classes for these, but one of its dependencies has no build for Python 3.15.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "/inference.GRPCInferenceService"

_Field = descriptor_pb2.FieldDescriptorProto
_MAP_ENTRY = "ParametersEntry"
# By message, each field's number and type. A type in brackets is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "ModelRequest": {"name": (1, "string")},
    "Tensor": {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "[int64]")},
    "ModelMetadataResponse": {"inputs": (4, "[Tensor]")},
    "TransactionPolicy": {"decoupled": (1, "bool")},
    "ModelConfig": {"model_transaction_policy": (19, "TransactionPolicy")},
    "ModelConfigResponse": {"config": (1, "ModelConfig")},
    "Parameter": {
        "bool_param": (1, "bool"),
        "int64_param": (2, "int64"),
        "string_param": (3, "string"),
        "double_param": (4, "double"),
    },
    _MAP_ENTRY: {"key": (1, "string"), "value": (2, "Parameter")},
    "InferRequest": {
        "model_name": (1, "string"),
        "parameters": (4, f"[{_MAP_ENTRY}]"),
        "inputs": (5, "[Tensor]"),
        "raw_input_contents": (7, "[bytes]"),
    },
    "InferResponse": {
        "parameters": (4, f"[{_MAP_ENTRY}]"),
        "outputs": (5, "[Tensor]"),
        "raw_output_contents": (6, "[bytes]"),
    },
    "StreamResponse": {"error_message": (1, "string"), "infer_response": (2, "InferResponse")},
}


def _message_classes() -> dict[str, Any]:
    # Under proto2 a field that is set to 0 or False is still sent, which a Parameter needs to show its type.
    file = descriptor_pb2.FileDescriptorProto(name="triton.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        message.options.map_entry = message_name == _MAP_ENTRY
        for name, (number, declared) in fields.items():
            type_name = declared.strip("[]")
            label = _Field.LABEL_OPTIONAL if declared == type_name else _Field.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if type_name in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_classes = _message_classes()
ModelRequest = _classes["ModelRequest"]
ModelMetadataResponse = _classes["ModelMetadataResponse"]
ModelConfigResponse = _classes["ModelConfigResponse"]
InferRequest = _classes["InferRequest"]
StreamResponse = _classes["StreamResponse"]
