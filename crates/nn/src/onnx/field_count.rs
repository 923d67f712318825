//! Bounds the memory that decoding a file takes, before it is decoded.
//!
//! An empty submessage is two bytes in a file and over a hundred in memory, so the file size alone
//! is not a useful bound.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::error::OnnxError;
use crate::limits::{MAX_GRAPH_ITEMS, Quota};

/// The maximum number of strings, submessages and integers in the decoded messages.
const MAX_FIELDS: usize = 1_000_000;

/// The messages of [`proto`](super::proto).
#[derive(Clone, Copy)]
enum MessageType {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

struct FieldCounter {
    graph_items: Quota,
    fields: Quota,
}

/// Checks the number of graph items and of fields in the encoded model `bytes`.
pub fn check_field_counts(bytes: &[u8]) -> Result<(), OnnxError> {
    let mut counter = FieldCounter {
        graph_items: Quota::new("nodes and tensors", MAX_GRAPH_ITEMS),
        fields: Quota::new("attributes, names and integers", MAX_FIELDS),
    };
    counter.count_fields(MessageType::Model, bytes)
}

impl FieldCounter {
    fn count_fields(
        &mut self,
        message_type: MessageType,
        mut bytes: &[u8],
    ) -> Result<(), OnnxError> {
        use MessageType::*;
        while !bytes.is_empty() {
            let (tag, wire_type) = decode_key(&mut bytes)?;
            let mut field = bytes;
            skip_field(wire_type, tag, &mut bytes, DecodeContext::default())?;
            if wire_type != WireType::LengthDelimited {
                // A float takes no more memory than file space.
                if wire_type == WireType::Varint {
                    self.fields.reserve(&[1])?;
                }
                continue;
            }
            let len = decode_varint(&mut field)? as usize;
            let is_packed_integers =
                matches!((message_type, tag), (Attribute, 8) | (Tensor, 1 | 5 | 7));
            self.fields.reserve(&[if is_packed_integers { len } else { 1 }])?;
            let field_type = match (message_type, tag) {
                (Model, 7) => Graph,
                (Graph, 1) => Node,
                (Graph | Attribute, 5) => Tensor,
                (Graph, 11 | 12) => ValueInfo,
                (Node, 5) => Attribute,
                (ValueInfo, 2) => Type,
                (Type, 1) => TensorType,
                (TensorType, 2) => Shape,
                _ => continue,
            };
            if matches!(message_type, Graph) {
                self.graph_items.reserve(&[1])?;
            }
            self.count_fields(field_type, &field[..len])?;
        }
        Ok(())
    }
}
