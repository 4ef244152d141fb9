//! `#[derive(Element)]`, which the `zcoll` crate exports. It lists a struct's fields for `zcoll::element!`.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Error, parse_macro_input, parse_quote};

/// Makes a struct of elements an element. Its fields are sent in their order, and its padding is never touched.
#[proc_macro_derive(Element)]
pub fn element(input: TokenStream) -> TokenStream {
    let DeriveInput { ident, mut generics, data, .. } = parse_macro_input!(input);
    let fields = match data {
        Data::Struct(data) if !data.fields.is_empty() => data.fields,
        _ => {
            let cure =
                "only a struct with fields can be an element, since any bits may arrive; send an enum as an integer";
            return Error::new(ident.span(), cure).into_compile_error().into();
        }
    };
    let members = fields.members();
    if generics.params.is_empty() {
        return quote!(::zcoll::element!(#ident { #(#members),* });).into();
    }
    let bounds = &mut generics.make_where_clause().predicates;
    bounds.push(parse_quote!(Self: ::core::marker::Copy + ::core::marker::Send + ::core::marker::Sync + 'static));
    for kind in fields.iter().map(|field| &field.ty) {
        bounds.push(parse_quote!(#kind: ::zcoll::Element));
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    // `@fields` compiles only if it names every field once, which is what the trait asks for.
    quote! {
        unsafe impl #parameters ::zcoll::Element for #ident #arguments #bounds {
            fn describe() -> (&'static ::zcoll::Datatype, ::core::primitive::usize) {
                (::zcoll::datatype_once(|| ::zcoll::element!(@fields #(#members)*)), 1)
            }
        }
    }
    .into()
}
